"""Which topic and key prefix a stream gets where `kafka.topic` leaves something out."""

from dataclasses import replace

import pytest

from omnifeed.connector.catalog.sharing import Place, SharedPlaces
from omnifeed.connector.settings.model import Settings
from omnifeed.connector.state.checkpoint import Property, Stream, Topic
from omnifeed.store.address import Address
from omnifeed.store.errors import Halt
from omnifeed.store.model import Kind


class Places:
    """Gives streams their places one after another, as the pipeline does."""

    def __init__(self, template, **settings):
        self.chooser, self.streams = SharedPlaces(template, Settings(name="crm", **settings)), {}

    def add(self, id, name, source=None, kind=Kind.NODE, key_type="string"):
        columns = (Property("id", key_type, False),)
        stream = Stream(kind, name, Address(source).name, selected=True, columns=columns)
        place = self.chooser.choose(id, stream, self.streams)
        stream = replace(stream, topic=Topic(place.topic), key_prefix=place.key_prefix)
        self.chooser.require_fit(id, stream, place.topic, self.streams)
        self.streams = self.streams | {id: stream}
        return place

    def change(self, id, **fields):
        self.streams = self.streams | {id: replace(self.streams[id], **fields)}


def test_a_name_is_taken_over_from_a_dropped_type_and_not_from_a_renamed_one():
    places = Places("crm.{kind}")
    assert places.add("1", "P") == Place("crm.node", (("_type", "node.P"),))
    places.change("1", name="Q")
    assert places.add("2", "P").key_prefix[0][1].startswith("node.P-")
    places.change("1", dropped=True)
    assert places.add("3", "P") == Place("crm.node", (("_type", "node.P"),), "1")


def test_the_source_joins_the_key_where_the_template_leaves_it_out():
    assert Places("all").add("1", "P", "acme").key_prefix == (("_source", "acme"), ("_type", "node.P"))
    assert Places("all").add("1", "t", "acme", Kind.TABLE).key_prefix == (("_source", "acme"),)
    places = Places("crm.{type}", format="upsert-avro")
    assert places.add("1", "P", "acme") == Place("crm.P", (("_source", "acme"),))
    assert places.add("2", "P", "bolt") == Place("crm.P", (("_source", "bolt"),))
    assert places.add("3", "p", "core").topic.startswith("crm.p-")
    with pytest.raises(Halt, match=r"other key columns.*add \{source} to kafka"):
        places.add("4", "P", "dart", key_type="int64")
