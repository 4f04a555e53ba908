"""What is kept of one table, graph or branch is not kept of each of many."""

import gc
import os
import weakref

import pyarrow as pa

from omnifeed import feed
from omnifeed.feed.diff.key_summary import KeySummary
from omnifeed.store import cache, open_source
from omnifeed.store.lance.fragment import Fragment
from omnifeed.store.server.spool import KeyedSpool
from omnifeed.store.storage import Storage
from tests.support.memory import InMemory, catch_up
from tests.support.standin import StandIn
from tests.support.standin_graphs import Script
from tests.support.tables import write
from tests.support.writer import GraphWriter


def watch_instances(monkeypatch, kind):
    """Gives a function that counts those which were made from now on, and are still alive."""
    made, init = weakref.WeakSet(), kind.__init__
    monkeypatch.setattr(kind, "__init__", lambda self, *given: made.add(self) or init(self, *given))

    def count():
        gc.collect()
        return len(made)

    return count


def inserted_ids(connector):
    values = (record.json() for records in connector.topics.values() for record in records if record.value)
    return sorted(value["after"]["id"] for value in values if value.get("op") == "c")


def test_quiet_tables_give_up_their_parsed_fragments(tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "_PARSED_FRAGMENTS", 100)
    paths = [tmp_path / f"t{number}.lance" for number in range(10)]
    for path in paths:
        write(path, {"id": range(40)}, max_rows_per_file=1)
    fragments = watch_instances(monkeypatch, Fragment)
    connector = InMemory(tmp_path, {"source.key": ["id"]})
    connector.run()
    for id in (40, 41):
        for path in paths:
            write(path, {"id": [id]})
        catch_up(connector.pipeline)
        assert 40 < fragments() < 150
    assert inserted_ids(connector) == [40] * 10 + [41] * 10


def test_quiet_graphs_give_up_their_manifests(tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "_PARSED_FRAGMENTS", 50)
    graphs = [GraphWriter(tmp_path / f"g{n}.omni", {"Person": {"age": pa.int32()}}) for n in range(8)]
    fragments = watch_instances(monkeypatch, Fragment)
    connector = InMemory(tmp_path / "*")
    connector.run()
    for batch in ("abcde", "fghij"):
        for graph in graphs:
            for id in batch:
                graph.commit(append={"Person": [{"id": id}]})
        catch_up(connector.pipeline)
    assert fragments() < 100
    assert inserted_ids(connector) == sorted("abcdefghij" * 8)


def test_one_sources_retry_keeps_the_key_summaries_of_the_others(tmp_path):
    for name in ("a", "ab"):
        write(tmp_path / name, {"id": [1]})
    source, tables = open_source(tmp_path / "*", key=["id"]), {}
    for name, partition in source.partitions().items():
        snapshot = partition.snapshot(partition.head())
        (pin,) = snapshot.pins.values()
        assert feed.get(snapshot, pin.type.name, 1).num_rows == 1
        tables[name] = pin.open()
    source.forget(min(tables, key=len))
    emptied = [KeySummary.of(tables[name], tables[name].key).is_empty for name in sorted(tables, key=len)]
    assert emptied == [True, False]


def test_an_idle_server_does_not_hold_its_last_commit(monkeypatch):
    script = Script(Person={"age": "I32"})
    for number in range(3):
        script.write(Person={f"p{number}": {"age": number}})
    spools = watch_instances(monkeypatch, KeyedSpool)
    with StandIn(script.steps) as server:
        connector = InMemory(server.url, {"start": "beginning"})
        connector.run()
        assert (inserted_ids(connector), spools()) == (["p0", "p1", "p2"], 0)


def test_files_with_odd_names_do_not_each_keep_a_connection(s3, name):
    refs = [f"agent%2F{number}.json" for number in range(100)]
    for ref in refs:
        s3.put(f"{name}/{ref}", ref.encode())
    storage = Storage(s3.uri(name), s3.reader.storage_options)
    before = len(os.listdir("/dev/fd"))
    assert [storage.read(f"{storage.root}/{ref}").decode() for ref in refs] == refs
    assert len(os.listdir("/dev/fd")) - before < 60
