"""Graphs on a real S3 server, read with credentials that may only get and list."""

import shutil
import threading
from types import SimpleNamespace

import pyarrow as pa
import pytest

from omnifeed.connector.pipeline.pipeline import Pipeline
from omnifeed.connector.settings.load import load_settings
from omnifeed.connector.telemetry.metrics import Metrics
from omnifeed.store import Unreachable
from omnifeed.store.lance import latest_version
from omnifeed.store.plain.table import PlainTable
from tests.support.cli import Connector, flags, omnifeed
from tests.support.graphs import exactly
from tests.support.http_proxy import Cut, Stall, Status
from tests.support.memory import Collecting, InMemory, catch_up
from tests.support.tables import write
from tests.support.topics import Published
from tests.support.writer import GraphWriter


def reading(access, **options):
    return {"source.storage_options": access.storage_options | options}


@pytest.fixture
def people(tmp_path):
    graph = GraphWriter(tmp_path / "g.omni", {"Person": {"age": pa.int32()}, "Other": {}})
    graph.commit(append={"Person": [{"id": f"p{n:04}", "age": n} for n in range(1000)]})
    return graph


def test_a_moved_graph_gives_the_engines_answers_on_its_branches(recorded, s3, name, monkeypatch):
    recording = recorded("branches")
    uri = s3.upload(recording.graph, f"{name}/moved ~ Größe/elsewhere.omni")
    shutil.rmtree(recording.graph)
    for variable, value in s3.reader.env.items():
        monkeypatch.setenv(variable, value)
    assert {line["branch"] for line in omnifeed("branches", uri, "--json").lines} == set(recording.branches())
    for branch in ("nested", "team/a"):
        changes = omnifeed("changes", uri, "--branch", branch, "--format", "omnigraph").lines
        assert changes == recording.changes(branch)
    assert len(omnifeed("export", uri, "--at", "nested").lines) == len(recording.export("nested"))
    assert len(omnifeed("log", uri, "--json").lines) == len(recording.steps()) + 1
    ada = recording.state("team/a")["node", "Person"]["ada"]
    assert omnifeed("get", uri, "Person", "ada", "--at", "team/a").lines == [ada]
    last = recording.steps("nested")[-1]
    diff = omnifeed("diff", uri, last["commit"]["parent_commit_id"], "nested", "--format", "omnigraph")
    assert diff.lines == recording.changes("nested")[-len(last["changes"]) :]


def test_blobs_on_a_moved_branch(recorded, s3, name):
    blobs = recorded("blobs")
    uri = s3.upload(blobs.graph, f"{name}/docs.omni")
    changes = omnifeed(
        "changes", uri, "--branch", "edit", "--format", "omnigraph", settings=reading(s3.reader)
    )
    assert exactly(changes.lines) == exactly(blobs.changes("edit"))


def test_a_connector_follows_a_graph_into_a_bucket_and_across_a_cleanup(recorded, s3, kafka, name):
    cleanup = recorded("cleanup")
    Connector(cleanup.folder / "early.omni", kafka.brokers, name).once()
    connector = Connector(
        s3.upload(cleanup.graph, f"{name}/crm.omni"), kafka.brokers, name, reading(s3.reader)
    )
    assert "a cleanup removed it" in connector.once(status=3).messages
    connector.once(settings={"on_gap": "resnapshot"})
    assert Published(connector).check().state() == cleanup.state()
    connector("verify")


def test_passing_errors_are_retried_by_the_running_connector(people, s3, kafka, name):
    people.commit(upsert={"Person": [{"id": "p0001", "age": -1}]}, delete={"Person": ["p0002"]})
    uri = s3.upload(people.path, f"{name}/g.omni")
    with s3.proxy() as proxy:
        settings = {
            "start": "beginning",
            "on_gap": "resnapshot",
            **reading(proxy.reader, client_max_retries="0"),
        }
        proxy.inject(Status(503), match="/nodes/.*/_versions/")
        proxy.inject(Stall(0), times=12, match="/nodes/.*/data/")  # More than Lance retries by itself.
        connector = Connector(uri, kafka.brokers, name, settings)
        assert "keeps trying" in connector.once().messages
        assert sum(request.fault is not None for request in proxy.requests) == 13
    assert [event["op"] for event in Published(connector).check().events()] == ["c"] * 1000 + ["u", "d"]


def test_no_failed_request_is_mistaken_for_a_gap(people, s3, name):
    uri = s3.upload(people.path, f"{name}/g.omni")
    with s3.proxy() as proxy:
        settings = {"on_gap": "resnapshot", "start": "now", **reading(proxy.reader, client_max_retries="0")}
        caught_up = InMemory(uri, settings)
        caught_up.run()
        people.commit(upsert={"Person": [{"id": "p0001", "age": -1}]}, delete={"Person": ["p0002"]})
        s3.upload(people.path, f"{name}/g.omni")
        for part, fault in (
            ("list-type", Status(500, "InternalError")),
            ("_schema", Stall(0)),
            ("__manifest/_versions/", Status(500, "InternalError")),
            ("__manifest/data", Cut()),
            ("nodes/.*/_versions/", Status(503)),
            ("nodes/.*/_versions/", Cut()),
            ("nodes/.*/data", Stall(0)),
            ("nodes/.*/_deletions", Status(500, "InternalError")),
        ):
            connector = caught_up.copy()
            proxy.inject(fault, times=None, match=part)
            with pytest.raises(Unreachable):
                connector.run()
            proxy.heal()
            connector.run()
            assert [event["op"] for event in connector.published.check().events()] == ["u", "d"], part


def test_wrong_credentials_and_a_wrong_bucket_are_told_apart(people, s3, name):
    uri = s3.upload(people.path, f"{name}/g.omni")
    result = omnifeed("log", uri, settings=reading(s3.reader, aws_secret_access_key="s-41c7e0b2"), status=3)
    assert "Check the credentials" in result.messages
    assert "s-41c7e0b2" not in result.stderr
    assert (
        "Check the path"
        in omnifeed("log", s3.uri(f"{name}/none.omni"), settings=reading(s3.reader), status=2).messages
    )


def test_requests_per_idle_poll_and_per_commit(people, s3, name, monkeypatch):
    """docs/object-storage.md quotes these figures."""
    monkeypatch.setattr(latest_version, "_REMOTE_RECHECK_SECONDS", 3600)
    uri = s3.upload(people.path, f"{name}/g.omni")
    with s3.proxy() as proxy:
        settings = load_settings(
            None, flags({"source.uri": uri, **reading(proxy.reader)})[1::2], variables=False
        )
        source = settings.open_source()
        batches = []
        pipeline = Pipeline(settings, source, None, Collecting(settings, batches.append), Metrics(name))

        def poll(**commit):
            if commit:
                people.commit(**commit)
                s3.upload(people.path, f"{name}/g.omni")
            proxy.requests.clear()
            batches.clear()
            catch_up(pipeline)
            events = sum(map(len, batches))
            assert {request.method for request in proxy.requests} <= {"GET", "HEAD"}
            return events, len(proxy.requests)

        assert poll()[0] == 1000
        assert [poll() for _ in range(3)] == [(0, 1)] * 3
        for n in range(2):
            insert = poll(append={"Person": [{"id": f"new{n}"}]})
            update = poll(upsert={"Person": [{"id": f"p000{n}", "age": -1}]})
            delete = poll(delete={"Person": [f"p001{n}"]})
            for (events, requests), most in zip((insert, update, delete), (6, 8, 7), strict=True):
                assert events == 1
                assert requests <= most
        monkeypatch.setattr(latest_version, "clock", SimpleNamespace(monotonic=lambda: float("inf")))
        assert poll() == (0, 3)


def test_an_idle_folder_costs_one_request_a_table_and_its_tables_are_polled_at_once(
    tmp_path, s3, name, monkeypatch
):
    monkeypatch.setattr(latest_version, "_REMOTE_RECHECK_SECONDS", 3600)
    tables = 20
    for n in range(tables):
        write(tmp_path / f"db/t{n}.lance", {"id": [1]})
    chosen = {"source.uri": s3.upload(tmp_path / "db", f"{name}/db"), "source.key": ["id"], "start": "now"}
    with s3.proxy() as proxy:
        settings = load_settings(None, flags(chosen | reading(proxy.reader))[1::2], variables=False)
        pipeline = Pipeline(
            settings, settings.open_source(), None, Collecting(settings, print), Metrics(name)
        )
        catch_up(pipeline)
        together, commits = threading.Barrier(tables, timeout=10), PlainTable.commits

        def once_all_have_begun(table, after):
            together.wait()
            return commits(table, after)

        monkeypatch.setattr(PlainTable, "commits", once_all_have_begun)
        proxy.requests.clear()
        assert not catch_up(pipeline)
        assert len(proxy.requests) == tables + 1  # The one more lists the folder.
