"""In object storage the coming commits are read at once, and that changes nothing but the wait."""

import re
import threading
from collections import Counter

import pyarrow as pa
import pytest

from omnifeed.store.lance.table import LanceTable
from tests.support.cli import Samples, omnifeed
from tests.support.http_proxy import Stall
from tests.support.memory import InMemory
from tests.support.processes import wait_until
from tests.support.writer import GraphWriter


def changes(source, *more, **settings):
    found = omnifeed("changes", source, "--format", "omnigraph", *more, settings=settings)
    return found.lines


def test_one_slow_request_does_not_hold_up_the_reading_of_later_commits(tmp_path, s3, name):
    graph = GraphWriter(tmp_path / "g.omni", {"Person": {"age": pa.int64()}})
    commits, files = [], []
    for age in range(10):
        commits.append(graph.commit(append={"Person": [{"id": f"p{age}", "age": age}]}))
        files.append(graph.datasets["Person"].get_fragments()[-1].data_files()[0].path)
    uri = s3.upload(graph.path, f"{name}/g.omni")
    with s3.proxy() as proxy:
        proxy.inject(Stall(), match=files[0])
        seen = []

        def release():
            try:
                seen.append(
                    wait_until(lambda: any(files[-1] in r.path for r in proxy.requests), "the last file", 20)
                )
            finally:
                proxy.heal()

        threading.Thread(target=release).start()
        options = {"source.storage_options": proxy.reader.storage_options}
        assert changes(uri, **options) == changes(graph.path)
        assert seen
        assert sum(file in request.path for file in files[1:] for request in proxy.requests) <= 2 * 9
        versions = [r.path for r in proxy.requests if "/nodes/" in r.path and r.path.endswith(".manifest")]
        assert len(versions) <= 3 * len(commits)


def test_a_backlog_fetches_each_small_file_once(tmp_path, s3, name):
    graph = GraphWriter(tmp_path / "g.omni", {"Person": {"age": pa.int64()}})
    loaded = graph.commit(append={"Person": [{"id": f"p{n}", "age": 0} for n in range(20)]})
    for n in range(10):
        graph.commit(append={"Person": [{"id": f"new{n}", "age": 0}]})
        graph.commit(upsert={"Person": [{"id": f"p{n}", "age": 1}]})
    uri = s3.upload(graph.path, f"{name}/g.omni")
    with s3.proxy() as proxy:
        proxy.latency = 0.02  # So that the threads' requests overlap.
        options = {"source.storage_options": proxy.reader.storage_options}
        assert len(changes(uri, "--start", f"after:{loaded}", **options)) == 20
        fetched = Counter(r.path for r in proxy.requests if r.method == "GET")
    for folder in ("__manifest/data/", "/_deletions/", "/nodes/.*/_versions/"):
        times = [count for path, count in fetched.items() if re.search(folder, path)]
        # A start reads the first commit apart.
        assert len(times) >= 20 and sum(times) <= len(times) + 3, folder


@pytest.mark.parametrize("graph", ["random-1", "schema"])
def test_the_records_and_the_rows_scanned_are_those_from_a_disk(recorded, s3, name, tmp_path, graph):
    local = recorded(graph).graph
    options = {"source.storage_options": s3.reader.storage_options}
    remote = changes(s3.upload(local, f"{name}/graph.omni"), "--stats", tmp_path / "remote", **options)
    assert remote == changes(local, "--stats", tmp_path / "local")
    ours, theirs = (Samples((tmp_path / side).read_text()) for side in ("remote", "local"))
    assert ours("rows_scanned_total") == theirs("rows_scanned_total")


def test_an_excluded_property_is_not_read_ahead_under_a_later_name(recorded, s3, name, monkeypatch):
    uri, read, stored = s3.upload(recorded("schema").graph, f"{name}/g.omni"), set(), LanceTable._stored

    def spy(table, columns):
        read.update((table.type.name, column.name) for column in columns)
        return stored(table, columns)

    monkeypatch.setattr(LanceTable, "_stored", spy)
    options = {"source.storage_options": s3.reader.storage_options}
    changes(uri, **options, **{"select.exclude_properties": ["Human.full_name"]})
    assert ("Person", "id") in read
    assert not read & {("Person", "name"), ("Person", "full_name")}


def test_the_guesses_for_a_partition_go_when_it_is_forgotten(tmp_path, s3, name):
    graph = GraphWriter(tmp_path / "g.omni", {"Person": {"age": pa.int64()}})
    for age in range(10):
        graph.commit(append={"Person": [{"id": f"p{age}", "age": age}]})
    settings = {"source.storage_options": s3.reader.storage_options, "start": "beginning"}
    connector = InMemory(s3.upload(graph.path, f"{name}/g.omni"), settings)
    for _ in connector.steps(one_commit_each=True):
        context = connector.pipeline._context
        if context.scanner.prefetcher._fetches:
            break
    assert context.scanner.prefetcher._fetches
    context.forget("/")
    assert not context.scanner.prefetcher._fetches
    context.scanner.close()
