import random
from dataclasses import dataclass

import pytest

from omnifeed.connector.state.frozen import differences
from omnifeed.connector.state.stream_map import StreamMap
from omnifeed.store.address import Address, address_of, scoped_id, unscoped_id


@dataclass(frozen=True)
class Row:
    partition: str
    step: int


@pytest.mark.parametrize("keys", [5, 300])
def test_a_stream_map_behaves_as_a_dictionary_and_leaves_earlier_versions_alone(keys):
    chance, versions = random.Random(keys), [(StreamMap.indexed({}), {})]
    for step in range(1500):
        streams, plain = versions[-1]
        key = str(chance.randrange(keys))
        value = None if chance.random() < 0.3 else Row(chance.choice("abc"), step)
        streams, plain = streams.put(key, value), {k: v for k, v in (plain | {key: value}).items() if v}
        earlier, was = chance.choice(versions[-20:])
        changed, gone = differences(earlier, streams)
        assert sorted(changed) == sorted(k for k in plain if plain[k] is not was.get(k))
        assert gone == sorted(was.keys() - plain.keys())
        assert (dict(earlier), len(streams), key in streams) == (was, len(plain), key in plain)
        assert (streams == earlier) == (plain == was)
        assert streams.in_partition("a") == {k: v for k, v in plain.items() if v.partition == "a"}
        versions.append((streams, plain))


def test_the_streams_of_trunks_stay_up_to_date():
    branch = Address(table="t", branch="work").name
    chance, streams, plain = random.Random(1), StreamMap.indexed({}), {}
    for step in range(300):
        partition = chance.choice(["t", branch])
        key = f"{partition}:{chance.randrange(5)}"
        value = None if chance.random() < 0.3 else Row(partition, step)
        streams, plain = streams.put(key, value), {k: v for k, v in (plain | {key: value}).items() if v}
        assert dict(streams.of_trunks()) == {k: v for k, v in plain.items() if v.partition != branch}


def test_a_change_among_many_streams_copies_few_of_them():
    streams = StreamMap.indexed({str(n): Row(str(n % 100), 0) for n in range(10_000)})
    changed = streams
    for step in range(50):
        changed = changed.put("7", Row("7", step))
    assert changed._shared is streams._shared
    assert differences(streams, changed) == (["7"], [])


@pytest.mark.parametrize("text", ["agent/7", "a#b", "x=y/branch=z", "100%", "é ü"])
def test_any_text_survives_in_a_partitions_name(text):
    for address in (Address(branch=text), Address(text, "t", text), Address(source=text)):
        assert address_of(address.name) == address
        assert unscoped_id(scoped_id(address.name, text)) == text


def test_released_partitions_keep_their_names_and_ids():
    assert (Address().name, Address(table="a#b").name) == ("/", "a#b")
    assert scoped_id("/", "x") == scoped_id("a#b", "x") == "x"
    assert unscoped_id("a#b") == "a#b"
