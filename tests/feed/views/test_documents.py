"""What documents cost, and that they do not depend on how they are batched. The catalog's tests judge their values."""

from itertools import pairwise

import pyarrow as pa
import pytest

from omnifeed.feed.emit import ScanOptions
from omnifeed.feed.views import documents, groups, hops, includes
from omnifeed.feed.views.document_plan import Aggregate, Document, IncludePlan, OperandPlan, Order
from omnifeed.feed.views.plan import Input
from omnifeed.feed.views.reading import changes_of, rows_of
from omnifeed.store import open_source
from omnifeed.store.errors import Halt
from omnifeed.store.model import Column, Cost
from tests.support.writer import GraphWriter

PEOPLE = 600
ITEMS = pa.list_(pa.struct({"id": pa.string(), "edge": pa.struct({"id": pa.string()})}))
ID = (("id", "id"),)


@pytest.fixture(scope="module")
def snapshots(tmp_path_factory):
    """Half of the people work at one hub, and each of the others alone. Then come three commits of one row."""
    graph = GraphWriter(
        tmp_path_factory.mktemp("documents") / "g.omni",
        {"Person": {"name": pa.string(), "age": pa.int64()}, "Company": {}},
        {"WorksAt": ("Person", "Company", {})},
    )
    people = [{"id": f"p{n:03}", "age": n} for n in range(PEOPLE)]
    jobs = [{"id": f"w{n}", "src": f"p{n:03}", "dst": f"c{n * (n % 2):03}"} for n in range(PEOPLE)]
    companies = [{"id": f"c{n:03}"} for n in (0, *range(1, PEOPLE, 2))]
    graph.commit(append={"Person": people, "Company": companies, "WorksAt": jobs})
    for person in (
        {"id": "p001", "age": 0},
        {"id": "p003", "age": 0},
        {"id": "p005", "age": 5, "name": "new"},
    ):
        graph.commit(upsert={"Person": [person]})
    source = open_source(graph.path)
    return [source.snapshot(commit) for commit in source.commits()]


def company(snapshot, *names):
    root, job, person = (snapshot.pin(name).type.id for name in ("Company", "WorksAt", "Person"))
    shown = (Input(job, ID, "dst", "src"), Input(person, ID))
    bare = (Input(job, (), "dst", "src"), Input(person, ()))
    age = (OperandPlan("age", pa.int64(), "age"),)
    every = {
        "all": (IncludePlan("all", shown), ITEMS),
        "oldest": (IncludePlan("oldest", shown, age, order_by=(Order("age", True),), limit=2), ITEMS),
        "years": (IncludePlan("years", bare, age, aggregate=Aggregate("sum", "age")), pa.int64()),
    }
    chosen = [every[name] for name in names or every]
    columns = (Column("id", pa.string()), *(Column(include.name, type) for include, type in chosen))
    return Document("company", Input(root, ID), tuple(include for include, _ in chosen), columns)


def events(emits):
    return [event for emit in emits for event in emit.to_table().to_pylist()]


@pytest.fixture
def small_batches(monkeypatch):
    for module in (groups, hops, includes):
        monkeypatch.setattr(module, "BATCH_ROWS", 16)


def test_an_install_reads_each_input_once(snapshots):
    cost, head = Cost(), snapshots[-1]
    found = events(rows_of(company(head), head, ScanOptions(), cost))
    assert len(found) == 301
    assert (cost.lookups, cost.rows) == (0, 301 + 2 * PEOPLE)


def test_lookups_and_little_room_give_the_same_documents(snapshots, small_batches):
    head, cost = snapshots[-1], Cost()
    held = events(rows_of(company(head), head, ScanOptions(), Cost()))
    assert events(rows_of(company(head), head, ScanOptions(sort_bytes=3000), cost)) == held
    assert cost.lookups > 0
    assert [item["id"] for item in held[0]["after"]["oldest"]] == ["p598", "p596"]


def test_a_commit_reads_only_what_its_documents_join(snapshots):
    view, costs, counts = company(snapshots[-1]), [], []
    for before, after in pairwise(snapshots[1:]):
        costs.append(Cost())
        counts.append(len(events(changes_of((view, before), (view, after), ScanOptions(), costs[-1]))))
    assert counts == [1, 1, 0]
    assert costs[1].rows < 30
    assert (costs[2].lookups, costs[2].rows) == (0, 2)


def test_a_limit_or_an_aggregate_does_not_hold_a_hubs_neighbours(snapshots, small_batches, monkeypatch):
    head = snapshots[-1]
    monkeypatch.setattr(documents, "MAX_DOCUMENT_BYTES", 6000)
    first = next(rows_of(company(head, "oldest", "years"), head, ScanOptions(sort_bytes=6000), Cost()))
    assert first.after["years"][0].as_py() == sum(range(0, PEOPLE, 2))
    with pytest.raises(Halt, match=r"views\.company\.include a `limit`"):
        next(rows_of(company(head, "all"), head, ScanOptions(sort_bytes=6000), Cost()))


def test_resuming_gives_exactly_the_rest(snapshots):
    view, rest = company(snapshots[-1]), ScanOptions(after_key=b"c001", max_rows=50)
    sides = (view, snapshots[0]), (view, snapshots[-1])
    assert events(changes_of(*sides, rest, Cost())) == events(changes_of(*sides, ScanOptions(), Cost()))[2:]
    assert events(rows_of(*sides[1], rest, Cost())) == events(rows_of(*sides[1], ScanOptions(), Cost()))[2:]
