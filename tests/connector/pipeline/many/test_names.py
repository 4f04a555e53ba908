"""What stands for a source in the names of topics: it is that source's alone, and it stays the same."""

import shutil

import lance
import pyarrow as pa
import pytest

from omnifeed.connector.catalog.source_labels import suffixed
from tests.connector.catalog.test_topic_template import delete_topics
from tests.support.cli import Connector
from tests.support.memory import InMemory
from tests.support.tenants import folder
from tests.support.topics import Published


def sources_by_topic(published):
    return {topic: {event["source"]["db"] for event in published.events(topic)} for topic in published.data}


def test_a_name_that_is_anothers_label_or_a_topic_of_the_branches_gets_a_suffix(tmp_path):
    names = ["a b", suffixed("a b"), "branches"]
    for name in names:
        folder(tmp_path, name)
    memory = InMemory(tmp_path / "*", {"kafka.topic": "{name}.{source}", "source.branches": ["*"]})
    memory.run()
    found = sources_by_topic(memory.published)
    assert sorted(map(sorted, found.values())) == [[name] for name in names]
    assert found[suffixed("branches")] == {"branches"}


def test_a_source_keeps_its_suffix_when_its_rival_has_gone(tmp_path):
    memory = InMemory(tmp_path / "*", {"on_gap": "resnapshot"})
    for name in ("a_b", "a.b"):
        folder(tmp_path, name)
        memory.run()
    shutil.rmtree(tmp_path / "a_b")
    memory.run()
    folder(tmp_path, "a.b", table="orders")
    memory.run()
    assert sources_by_topic(memory.published)[f"{suffixed('a.b')}.table.orders"] == {"a.b"}


def test_rivals_keep_their_topics_when_the_checkpoint_is_lost(tmp_path, kafka, name):
    connector = Connector(tmp_path / "*", kafka.brokers, name)
    for source in ("a_b", "a.b", "A_b"):
        folder(tmp_path, source), folder(tmp_path, source, ids=(1, 1), table="keyless")
        connector.once()
    before = sources_by_topic(Published(connector))
    delete_topics(kafka.brokers, f"{name}.checkpoint")
    folder(tmp_path, "a_b", ids=(2,))
    connector("reset", "--to", "snapshot", "--yes")
    assert sources_by_topic(Published(connector)) == before
    assert Published(connector).replay("a_b.table.users").keys() == {1, 2}
    connector("verify")


@pytest.mark.parametrize(
    "labels",
    [
        {"Tenant_1": "Tenant_1", "acme.eu": "acme.eu", "a b": suffixed("a b")},
        {"a.b": "a.b", "a_b": suffixed("a_b"), "a.table.b": suffixed("a.table.b")},
    ],
)
def test_the_topics_of_a_sources_branches_have_its_name(tmp_path, labels):
    tables = [folder(tmp_path, source) for source in labels]
    memory = InMemory(tmp_path / "*", {"source.branches": ["dev"]})
    memory.run()
    for table in tables:
        branch = lance.dataset(table).create_branch("dev")
        lance.write_dataset(pa.table({"id": [2], "name": ["x"], "ssn": ["y"]}), branch, mode="append")
    memory.run()
    for source, label in labels.items():
        (event,) = memory.published.events(f"branch.{label}.table.users")
        assert event["source"]["db"] == source
