"""Commands and subscribers under a `*`, and sources behind a server or in object storage."""

import json
import shutil
import threading
from contextlib import ExitStack

import lance
import pyarrow as pa
import pytest

from omnifeed.connector import subscribe
from tests.support.cli import Connector, omnifeed
from tests.support.graphs import Recording
from tests.support.memory import InMemory
from tests.support.processes import wait_until
from tests.support.standin import Reply, StandIn
from tests.support.standin_graphs import recorded
from tests.support.tenants import folder, graph
from tests.support.topics import Published
from tests.support.writer import GraphWriter


@pytest.fixture
def root(tmp_path):
    root = tmp_path / "tenants"
    graph(root, "acme"), graph(root, "beta"), folder(root, "shop"), folder(root, "shop", table="orders")
    return root


@pytest.fixture
def connector(root, kafka, name):
    connector = Connector(root / "*", kafka.brokers, name)
    connector.once()
    return connector


def published_by(connector, *command):
    before = len(Published(connector).events())
    connector(*command)
    return {(e["source"]["db"], e["source"]["table"]) for e in Published(connector).events()[before:]}


@pytest.mark.parametrize(
    ("names", "again"),
    [
        (["acme"], {("acme", "Person")}),
        (["Person"], {("acme", "Person"), ("beta", "Person")}),
        (["shop/orders", "beta"], {("shop", "orders"), ("beta", "Person")}),
        (["{root}/shop", "users"], {("shop", "users")}),
    ],
)
def test_resnapshot_takes_a_source_a_type_or_both(root, connector, names, again):
    assert published_by(connector, "resnapshot", *(name.format(root=root) for name in names)) == again


def test_verify_takes_one_source_and_a_damaged_one_hides_no_other(root, connector):
    (root / "beta.omni/_schema.ir.json").write_text("{")
    for given in ("acme", root / "acme.omni"):
        assert [t["topic"] for t in json.loads(connector("verify", given, "--json").stdout)["topics"]] == [
            f"{connector.name}.acme.node.Person"
        ]
    report = json.loads(connector("verify", "--json", status=3).stdout)
    assert [topic["topic"] for topic in report["topics"] if topic["skipped"]] == [
        f"{connector.name}.beta.node.Person"
    ]
    assert "Choose from: acme, beta" in connector("verify", "acne", status=2).messages


def test_the_advice_for_a_rebuilt_graph_resets_it_alone(root, connector):
    shutil.rmtree(root / "acme.omni")
    rebuilt = GraphWriter(root / "acme.omni", {"Pet": {}, "Person": {"name": pa.string()}})
    rebuilt.commit(append={"Person": [{"id": "bob"}], "Pet": [{"id": "rex"}]})
    assert "reset --source acme --to snapshot" in connector.once(status=3).messages
    again = published_by(connector, "reset", "--source", "acme", "--to", "snapshot", "--yes")
    assert again == {("acme", "Person"), ("acme", "Pet")}
    published = Published(connector)
    assert [set(published.replay(f"acme.node.{type}")) for type in ("Person", "Pet")] == [{"bob"}, {"rex"}]
    connector.once()
    connector("verify")


def test_a_reset_removes_a_source_that_is_gone(root, connector):
    shutil.rmtree(root / "shop"), shutil.rmtree(root / "beta.omni")
    connector.once(status=3)
    connector("reset", "shop", "beta", "--to", "snapshot", "--yes")
    connector.once()
    published = Published(connector)
    assert [topic for topic in published.data if published.replay(topic)] == ["acme.node.Person"]


def test_changes_and_subscribe_name_each_source(root, tmp_path):
    lines = omnifeed("changes", root / "*").stdout.splitlines()
    assert sorted(json.loads(line)["source"]["db"] for line in lines) == ["acme", "beta", "shop", "shop"]
    position = None
    for expected in ({"acme": 1, "beta": 1, "shop": 2}, {"late": 1}):
        rows = {}
        for batch in subscribe(root / "*", follow=False, position=position):
            rows[batch.source] = rows.get(batch.source, 0) + len(batch.upserts)
            position = batch.position
        assert rows == expected
        folder(root, "late")


def test_each_sources_branches_have_topics_of_their_own(root):
    memory = InMemory(root / "*", {"source.branches": ["dev"]})
    memory.run()
    branch = lance.dataset(root / "shop/users.lance").create_branch("dev")
    lance.write_dataset(pa.table({"id": [2], "name": ["x"], "ssn": ["y"]}), branch, mode="append")
    memory.run()
    assert [event["after"]["id"] for event in memory.published.events("branch.shop.table.users")] == [2]


def test_a_star_in_object_storage(root, s3, name):
    uri = s3.upload(root, name)
    memory = InMemory(f"{uri}/*", {"source.storage_options": s3.reader.storage_options})
    memory.run()
    assert sorted(event["source"]["db"] for event in memory.published.events()) == [
        "acme",
        "beta",
        "shop",
        "shop",
    ]


class Cluster(StandIn):
    """Serves its steps as each of its `graphs`. Those in `stalled` answer 503, and only once `go_on` is set."""

    def __init__(self, steps):
        self.graphs, self.stalled, self.go_on = ["a", "b"], set(), threading.Event()
        super().__init__(steps)

    def answer(self, target, headers, body):
        if target == "/graphs":
            return Reply(200, {"graphs": [{"graph_id": id, "uri": "elsewhere"} for id in self.graphs]})
        _, _, id, route = target.split("/", 3)
        if id in self.stalled:
            self.go_on.wait(60)
            return Reply(503, {"error": "loading"})
        return super().answer(f"/graphs/crm/{route}", headers, body)


def test_a_servers_graph_that_does_not_answer_holds_up_no_other(tmp_path):
    with ExitStack() as stack:
        server = stack.enter_context(Cluster(recorded(Recording("basics", tmp_path))))
        stack.callback(server.go_on.set)
        server.visible = 3
        memory = InMemory(f"{server.origin}/graphs/*")
        list(memory.steps(hold_partitions=True, leave_slow_behind=True))
        pipeline = memory.pipeline

        def versions():
            pipeline.poll()
            while pipeline.step():
                pass
            return {
                name[-1]: offset.commit.version for name, offset in pipeline.state.checkpoint.offsets.items()
            }

        first = versions()["a"]
        server.stalled, server.visible, server.graphs = {"a"}, 5, ["a", "b", "c"]
        wait_until(lambda: (at := versions())["b"] == at.get("c") != first, "the others went on")
        assert versions()["a"] == first
        server.go_on.set()
        wait_until(lambda: versions() and "/source=a" in pipeline.state.held, "it was held")
        server.stalled = set()
        wait_until(lambda: len(set(versions().values())) == 1 and not pipeline.state.held, "it went on")
    published = memory.published.check(interleaved=True)
    assert published.replay("a.node.Person") == published.replay("c.node.Person") != {}


def test_status_waits_for_a_source_that_has_not_started(root, connector):
    connector("status", "--wait", "--timeout", "5")
    graph(root, "late")
    assert connector("status", "--wait", "--timeout", "0.2", status=None).status == 4


def test_get_asks_for_the_path_of_one_source(root):
    refused = omnifeed("get", root / "*", "orders", 1, status=2)
    assert "Give the path of one in place of the `*`." in refused.messages
