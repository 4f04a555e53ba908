"""A graph's server to real Kafka: the same topics as from its files, through every interruption."""

import pytest

from omnifeed.connector.publishing.sequencer import Sequencer
from omnifeed.store import Halt, open_source
from omnifeed.store.errors import Reason
from omnifeed.store.server import http
from tests.support import standin_graphs
from tests.support.cli import Connector, Samples, omnifeed
from tests.support.engine import Engine
from tests.support.graphs import Player, exactly
from tests.support.processes import free_port
from tests.support.standin import Reply, StandIn, certificate
from tests.support.standin_graphs import Script
from tests.support.topics import Published

FROM_START = {"start": "beginning"}
TOO_LARGE = "x" * 2_000_000


@pytest.fixture(autouse=True)
def _short_waits(monkeypatch):
    monkeypatch.setattr(http, "FIRST_WAIT", 0.001)


def comparable(value):
    """A record without the time of publishing and the names of the connector and its source."""
    if isinstance(value, dict) and "source" in value:
        source = {k: v for k, v in value["source"].items() if k not in ("name", "db")}
        value = {k: v for k, v in value.items() if not k.startswith("ts_")} | {"source": source}
    return exactly(value)


def records(connector):
    return {
        topic: [(record.key, record.value and comparable(record.json())) for record in records]
        for topic, records in Published(connector).check().data.items()
    }


def rows(published):
    return {name: rows for (_, name), rows in published.state().items()}


def nonempty(script):
    return {name: rows for name, rows in script.state().items() if rows}


def summary(events):
    return [(event["op"], (event["after"] or event["before"])["id"]) for event in events]


@pytest.mark.real_kafka
def test_the_topics_equal_those_of_the_file_route(recorded, kafka, name, tmp_path):
    basics, tls = recorded("basics"), certificate(tmp_path)
    files = Connector(basics.graph, kafka.brokers, f"{name}f", FROM_START)
    files.once()
    with StandIn(standin_graphs.recorded(basics), later=True, tls=tls) as server:
        server.tokens, server.page_rows, calls = {"s3cret": {"read"}}, 5, iter(range(10**6))
        server.tamper = lambda *_: [None, None, Reply(503), None, Reply(0)][next(calls) % 5]
        access = {"source.token": "s3cret", "source.ca_file": str(tls[0])}
        served = Connector(server.url, kafka.brokers, f"{name}s", FROM_START | access)
        server.visible = 4
        served.once()
        server.visible = None
        result = served.once("--stats", tmp_path / "stats")
    assert records(served) == records(files)
    assert "s3cret" not in result.stderr and "HTTP Request" not in result.stderr
    stats = Samples((tmp_path / "stats").read_text())
    assert stats("intervals_total", path="server") == stats("intervals_total") > 0


@pytest.mark.parametrize(("graph", "later"), [("types", False), ("types", True), ("blobs", False)])
@pytest.mark.slow
def test_the_read_commands_print_what_they_print_for_the_files(recorded, graph, later):
    recording = recorded(graph)
    commands = [
        ["changes", "--format", "omnigraph"],
        ["changes", "--format", "omnigraph", "--start", "snapshot"],
    ]
    if graph == "types":
        commands += [
            ["changes"],
            ["changes", "--format", "upsert"],
            ["export"],
            ["log", "--json"],
            ["branches", "--json"],
        ]
    with StandIn(standin_graphs.recorded(recording), later) as server:
        for command, *more in commands:
            ours, theirs = (
                list(map(comparable, omnifeed(command, uri, *more).lines))
                for uri in (recording.graph, server.url)
            )
            if command == "export":  # Types are ordered by their ids, which a baseline does not tell.
                ours, theirs = (
                    sorted(rows, key=lambda row: row.get("type") or row["edge"]) for rows in (ours, theirs)
                )
            assert ours and theirs == ours, (command, more)


def test_commands_that_need_the_files_say_so():
    script = Script(Person={})
    step = script.write(Person={"ada": {}})
    with StandIn(script.steps) as server:
        for command, *more in (
            ("diff", script.steps[0].id, step.id),
            ("get", "Person", "ada"),
            ("export", "--at", step.id),
        ):
            assert "files" in omnifeed(command, server.url, *more, status=2).messages
        views = {"views": {"v": {"path": ["Knows"]}}}
        assert "server" in omnifeed("changes", server.url, settings=views, status=2).messages


def test_a_commit_that_spans_transactions_goes_on_where_it_stopped(kafka, name):
    script = Script(A={"text": "String"}, B={"text": "String"}, C={"text": "String"})
    ids = [f"k{n:02}" for n in range(25)]
    step = script.write(**{type: {id: {"text": type} for id in ids} for type in "ABC"})
    step.changes[40]["after"]["properties"]["text"] = TOO_LARGE
    with StandIn(script.steps) as server:
        server.page_rows = 7
        connector = Connector(
            server.url, kafka.brokers, name, FROM_START | {"kafka.max_transaction_events": 10}
        )
        connector.once(status=3)
        assert 25 < len(Published(connector).events()) <= 40
        connector.once(settings={"on_oversized": "omit"})
    events = Published(connector).check().events()
    assert [(e["source"]["table"], e["after"]["id"]) for e in events] == [
        (c["type"]["name"], c["id"]) for c in step.changes
    ]
    assert {event["transaction"]["id"] for event in events} == {step.id}


def test_a_restarted_baseline_ends_with_the_right_topics(kafka, name):
    script = Script(A={"text": "String"}, B={"text": "String"}, C={"text": "String"})
    step = script.write(**{type: {f"k{n:02}": {"text": type} for n in range(25)} for type in "ABC"})
    middle = step.changes[40]["type"]["name"]
    script.write(**{middle: {"k20": {"text": TOO_LARGE}}})
    with StandIn(script.steps) as server:
        connector = Connector(server.url, kafka.brokers, name, {"kafka.max_transaction_events": 10})
        connector.once(status=3)
        assert "k00" in rows(Published(connector))[middle]
        script.write(**{type: {"k00": None, "k01": {"text": "new"}, "k20": None} for type in "ABC"})
        connector.once()
        assert rows(Published(connector).check()) == script.state()
        connector("verify")


def shop():
    script = Script(Person={"age": "I32"}, Pet={"name": "String"})
    script.write(Person={"ada": {"age": 1}, "bo": {"age": 2}}, Pet={"rex": {}})
    return script


@pytest.mark.parametrize("policy", ["auto", "announce", "resnapshot", "stop"])
def test_a_409_follows_on_schema_change(kafka, name, policy):
    script = shop()
    with StandIn(script.steps) as server:
        connector = Connector(server.url, kafka.brokers, name, {"on_schema_change": policy})
        connector.once()
        script.write(Person={"ada": {"age": 3}})
        added = script.alter(add=[("Person", "city", "String")])
        script.write(Person={"ada": {"age": 3, "city": "Oslo"}}, Pet={"rex": None})
        renamed = script.alter(rename=[("Person", "age", "years")])
        script.write(Pet={"tom": {}})
        result = connector.once(status=3 if policy == "stop" else 0)
    published = Published(connector).check()
    changes = [(s["commit_id"], s["added"], s["renamed"]) for s in published.values("schema")[2:]]
    events = published.events()[3:]
    assert events[0]["after"] == {"id": "ada", "age": 3}
    if policy == "stop":
        assert added.id in result.messages and len(events) == 1 and not changes
        return
    assert changes[0] == (added.id, ["city"], [])
    if policy != "resnapshot":  # That one is waiting for its baseline by the time of the rename.
        assert changes[1:] == [(renamed.id, [], [{"from": "age", "to": "years"}])]
    again = [("r", "ada"), ("r", "bo")]
    expected = {
        "announce": [("u", "ada"), ("c", "tom")],
        "auto": [("u", "ada"), ("c", "tom"), *again],
        "resnapshot": [("c", "tom"), *again],
    }
    assert summary(e for e in events[1:] if e["op"] != "d") == expected[policy]
    if policy != "announce":
        assert rows(published) == script.state()


def test_every_recorded_schema_change_leaves_the_topics_equal_to_the_export(recorded, kafka, name):
    recording = recorded("schema")
    steps = standin_graphs.recorded(recording)
    with StandIn(steps) as server:
        connector = Connector(server.url, kafka.brokers, name, {"on_schema_change": "resnapshot"})
        for server.visible in (2, 6, 14, 16, None):  # The last run meets a type dropped and made again.
            connector.once()
            assert Published(connector).check().state() == recording.state(steps[: server.visible][-1].id)
    assert set(Published(connector).data) == {"node.Person", "node.Tag", "node.Team", "edge.Knows"}


def test_a_feed_that_cannot_pass_a_409_is_reconciled_whatever_on_gap_says(kafka, name):
    script = shop()
    with StandIn(script.steps) as server:
        server.starts_after_refusal = False
        connector = Connector(server.url, kafka.brokers, name)
        connector.once()
        script.alter(add=[("Person", "city", "String")])
        script.write(Person={"bo": None, "cy": {"city": "Oslo"}})
        connector.once()
    assert rows(Published(connector).check()) == script.state()


def test_a_410_follows_on_gap(recorded, kafka, name):
    cleanup = recorded("cleanup")
    with StandIn(standin_graphs.recorded(cleanup, graph="early.omni", answers="early")) as server:
        connector = Connector(server.url, kafka.brokers, name)
        connector.once()
        server.branches["main"] = standin_graphs.recorded(cleanup)
        assert "on_gap: resnapshot" in connector.once(status=3).messages
        assert Published(connector).state() == cleanup.state("early")
        connector.once(settings={"on_gap": "resnapshot"})
    published = Published(connector).check()
    assert published.state() == cleanup.state()
    (deleted,) = [event for event in published.events("node.Person") if event["op"] == "d"]
    assert (deleted["before"]["id"], deleted["source"]["reason"]) == ("bo", "gap")


def test_a_graph_moves_between_its_files_and_its_server_with_its_checkpoint(recorded, kafka, name):
    basics = recorded("basics")
    steps = standin_graphs.recorded(basics)
    stayed = Connector(basics.graph, kafka.brokers, f"{name}a", FROM_START)
    stayed.once()
    player, moved = Player(basics.graph), Connector(basics.graph, kafka.brokers, f"{name}b", FROM_START)
    with StandIn(steps) as server:
        for version, uri in ((3, basics.graph), (6, server.url), (9, basics.graph), (None, server.url)):
            player.play(until=version)
            server.visible = len(open_source(basics.graph).commits())
            moved.once(settings={"source.uri": str(uri)})
    assert records(moved) == records(stayed)
    assert len(Published(moved).values("schema")) == len(Published(stayed).values("schema"))


@pytest.mark.parametrize("first", ["files", "server"])
def test_a_graph_moves_even_inside_a_commit(recorded, kafka, name, first, monkeypatch):
    basics, write = recorded("basics"), Sequencer.publish

    def write_a_few(sequencer, *arguments, **options):
        if sequencer.checkpoint.seq >= 6:
            raise Halt(Reason.SCRATCH, "The disk is full.")
        return write(sequencer, *arguments, **options)

    with StandIn(standin_graphs.recorded(basics)) as server:
        old, new = (basics.graph, server.url) if first == "files" else (server.url, basics.graph)
        connector = Connector(old, kafka.brokers, name, FROM_START)
        with monkeypatch.context() as patch:
            patch.setattr(Sequencer, "publish", write_a_few)
            connector.once(settings={"kafka.max_transaction_events": 1}, status=3)
        assert 0 < len(Published(connector).events()) < len(basics.steps()[0]["changes"])
        connector.once(settings={"source.uri": str(new)})
    events = Published(connector).check().events()
    assert [id for _, id in summary(events)] == [change["id"] for change in basics.changes()]


def test_a_snapshot_without_the_export_permission_says_so(kafka, name):
    with StandIn(shop().steps) as server:
        server.tokens = {"s3cret": {"read"}}
        connector = Connector(server.url, kafka.brokers, name, {"source.token": "s3cret"})
        assert "`export` permission" in connector("check", status=3).messages
        connector("check", "--start", "now")
        assert "`export` permission" in connector.once(status=3).messages
        assert "`read` permission" in connector.once(settings={"source.token": "wrong"}, status=3).messages


@pytest.mark.real_kafka
def test_a_running_connector_follows_the_real_server_through_a_schema_change_and_a_cleanup(
    kafka, name, tmp_path
):
    schema = "node Person { handle: String @key  age: I32?  seen: DateTime? }  edge Knows: Person -> Person"
    graph, port = Engine(tmp_path / "cluster", schema, policy={"feed": ["read", "export"]}), free_port()
    people = [
        {"type": "Person", "data": {"handle": h, "seen": "2024-02-29T12:34:56.789Z"}}
        for h in ("ada", "bo", "cy")
    ]
    graph.load([*people, {"edge": "Knows", "from": "ada", "to": "bo", "data": {"id": "k"}}])
    settings = {"source.token": "s3cret", "on_gap": "resnapshot", "poll_interval": "100ms"}
    connector = Connector(f"http://127.0.0.1:{port}/graphs/crm", kafka.brokers, name, settings)

    def stored():
        state = {}
        for event in omnifeed("changes", graph.path, "--start", "snapshot").lines:
            source = event["source"]
            state.setdefault((source["schema"], source["table"]), {})[event["after"]["id"]] = event["after"]
        return state

    def caught_up():
        running.wait_until(lambda: Published(connector).state() == stored(), "the topics equal the files", 60)

    with connector.start(tmp_path) as running:
        with graph.serve({"feed": "s3cret"}, port):
            caught_up()
            graph.mutate('update Person set { age: 2 } where handle = "ada"')
            caught_up()
            graph.apply_schema(schema.replace("age: I32?", 'years: I32? @rename_from("age")'))
            running.wait_until(lambda: "Restart the server" in running.output(), "it asks for a restart")
        with graph.serve({"feed": "s3cret"}, port):
            caught_up()
        graph.mutate('delete Person where handle = "bo"')
        graph.mutate('update Person set { years: 3 } where handle = "ada"')
        graph.cleanup()
        with graph.serve({"feed": "s3cret"}, port):
            caught_up()
            connector("verify")
    published = Published(connector).check()
    assert [s["renamed"] for s in published.values("schema")[2:]] == [[{"from": "age", "to": "years"}]]
    assert "gap" in {event["source"].get("reason") for event in published.events()}
