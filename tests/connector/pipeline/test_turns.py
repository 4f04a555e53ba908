"""The tables of a folder take turns, and one that halts holds up no other."""

import random
import threading
from itertools import count, islice

import lance
import pytest

from omnifeed.connector.pipeline import poller
from omnifeed.connector.scan import cursors, scanner
from omnifeed.connector.state.phases import Trigger
from omnifeed.connector.state.state import Request
from omnifeed.connector.turns import fair_turns as turns
from omnifeed.connector.turns import holds
from omnifeed.feed.emit import ScanOptions
from omnifeed.store import Gap
from tests.support.memory import InMemory
from tests.support.tables import merge, write
from tests.support.tenants import graph

SETTINGS = {"source.key": ["id"], "kafka.max_transaction_events": 4, "poll_interval": "1ms"}


@pytest.fixture(autouse=True)
def short_turns(monkeypatch):
    monkeypatch.setattr(turns, "_TURN_SECONDS", 0.001)
    monkeypatch.setattr(turns, "_POLLING_SHARE", 1000)
    monkeypatch.setattr(holds, "_FIRST_RETRY_SECONDS", 3600)


def rows(ids, value=0):
    return {"id": list(ids), "v": [value] * len(list(ids))}


def assert_equal(connector, folder):
    published = connector.published.check(interleaved=True)
    for path in folder.glob("*.lance"):
        table = lance.dataset(path).to_table().to_pylist()
        assert published.replay(f"table.{path.stem}") == {row["id"]: row for row in table}


@pytest.fixture
def stalled(monkeypatch):
    """The scans of the tables and sources named `big…` wait before their first batch, as during a long sort."""
    release, scan = threading.Event(), scanner.Scanner.scan

    def slow(self, read):
        if "big" in read.stream:
            assert release.wait(60)
        yield from scan(self, read)

    monkeypatch.setattr(scanner.Scanner, "scan", slow)
    yield release
    release.set()


def step_until(connector, condition):
    for _ in range(20_000):
        if condition():
            return
        assert connector.pipeline.step()
    raise AssertionError("It never happened.")


@pytest.mark.parametrize("start", ["snapshot", "beginning"])
@pytest.mark.slow
def test_a_new_commit_overtakes_long_sorts_and_a_queue_of_large_tables(tmp_path, stalled, start):
    for n in range(4):
        write(tmp_path / f"big{n}.lance", rows(range(100)))
    write(tmp_path / "small.lance", rows([1]))
    connector = InMemory(tmp_path, SETTINGS | {"start": start})
    steps = connector.steps(take_turns=True)
    next(steps)
    step_until(connector, lambda: len(connector.published.events()) == 1)
    write(tmp_path / "small.lance", rows([2]))
    step_until(connector, lambda: len(connector.published.events()) == 2)
    assert len(connector.pipeline._context.scanner.cursors._open) == cursors._LONG_SCANS
    stalled.set()
    list(steps)
    assert_equal(connector, tmp_path)


def test_a_graphs_new_commit_overtakes_the_snapshot_of_another_graph(tmp_path, stalled):
    """A graph is one partition with a stream for each type."""
    graph(tmp_path, "big", ids=[f"p{n}" for n in range(100)])
    small = graph(tmp_path, "small")
    connector = InMemory(tmp_path / "*", {"kafka.max_transaction_events": 4, "poll_interval": "1ms"})
    steps = connector.steps(take_turns=True)
    next(steps)
    step_until(connector, lambda: len(connector.published.events()) == 1)
    small.commit(append={"Person": [{"id": "bo"}], "Knows": [{"id": "k", "src": "ada", "dst": "bo"}]})
    step_until(connector, lambda: len(connector.published.events()) == 3)
    assert {event["source"]["db"] for event in connector.published.events()} == {"small"}
    stalled.set()
    list(steps)
    published = connector.published.check(interleaved=True)
    assert len(published.replay("big.node.Person")) == 100
    assert set(published.replay("small.edge.Knows")) == {"k"}


@pytest.mark.parametrize("when", ["between polls", "during a read"])
@pytest.mark.parametrize("is_equal", [True, False])
def test_a_new_commit_overtakes_a_comparison_after_a_cleanup(tmp_path, monkeypatch, when, is_equal):
    big, small = tmp_path / "big.lance", tmp_path / "small.lance"
    for path, ids in ((big, [1]), (big, [2]), (small, [1])):
        write(path, rows(ids))
    connector = InMemory(tmp_path, SETTINGS)
    list(connector.steps(take_turns=True, hold_partitions=True))
    comparing, release, scan = threading.Event(), threading.Event(), scanner.Scanner.scan

    def cleaned_up_or_slow(self, read):
        if read.stream == "big" and read.before:
            raise Gap("A cleanup removed a data file.")
        if read.stream == "big":
            comparing.set()
            assert release.wait(10)
        yield from scan(self, read)

    monkeypatch.setattr(scanner.Scanner, "scan", cleaned_up_or_slow)
    dataset = write(big, rows([1, 2], 0 if is_equal else 1), mode="overwrite")
    if when != "during a read":
        dataset.cleanup_old_versions(retain_versions=1)
    connector.pipeline.poll()
    step_until(connector, comparing.is_set)
    write(small, rows([2]))
    step_until(connector, lambda: len(connector.published.events()) == 4)
    release.set()
    while connector.pipeline.step():
        pass
    assert list(connector.pipeline.state.held) == ([] if is_equal else ["big"])
    assert connector.committed.offsets["big"].commit.id == ("3" if is_equal else "2")
    assert len(connector.published.check(interleaved=True).events()) == 4


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.slow
def test_through_restarts_every_table_arrives_and_no_small_commit_is_split(tmp_path, seed):
    chance, names = random.Random(seed), ["a", "b", "c", "d"]
    for name in names:
        write(tmp_path / f"{name}.lance", rows(range(chance.choice([1, 30]))))
    connector = InMemory(tmp_path, SETTINGS)
    crashed_in = set()  # `InMemory` commits every step, so a crash splits even a small commit.
    for round in range(1, 9):
        for name in chance.sample(names, 3):
            merge(
                tmp_path / f"{name}.lance",
                rows(chance.sample(range(40), chance.choice([1, 3, 4, 25])), round),
            )
        requests = (
            [Request(f"r{round}", Trigger.RESNAPSHOT_ASKED, (chance.choice(names),))]
            if round % 3 == 0
            else []
        )
        for _ in islice(connector.steps(requests=requests, take_turns=True), chance.randrange(2, 25)):
            pass
        connector.pipeline.end_scans()
        crashed_in |= {o.transaction.id for o in connector.committed.offsets.values() if o.transaction}
    list(connector.steps(take_turns=True))
    assert_equal(connector, tmp_path)
    by_transaction = {}
    for event in connector.published.events():
        by_transaction.setdefault(event["transaction"]["id"], []).append(event["source"]["seq"])
    interleaved = {id for id, seqs in by_transaction.items() if seqs[-1] - seqs[0] >= len(seqs)}
    assert interleaved
    assert all(len(by_transaction[id]) > 4 or id.startswith("snapshot") for id in interleaved - crashed_in)


@pytest.mark.parametrize("turn_seconds", [0.001, 60])
def test_tables_that_have_a_new_commit_at_every_poll_starve_no_other(tmp_path, monkeypatch, turn_seconds):
    monkeypatch.setattr(turns, "_TURN_SECONDS", turn_seconds)
    for name in ("busy0", "busy1", "load0", "load1"):
        write(tmp_path / f"{name}.lance", rows(range(1 if name.startswith("busy") else 200)))
    connector, poll, ids = InMemory(tmp_path, SETTINGS), poller.Poller.poll, count(1)

    def write_and_poll(*arguments):
        id = next(ids)
        assert id < 100, "A table never got its turn."
        for name in ("busy0", "busy1"):
            write(tmp_path / f"{name}.lance", rows([id]))
        return poll(*arguments)

    monkeypatch.setattr(poller.Poller, "poll", write_and_poll)
    next(connector.steps(take_turns=True))
    step_until(connector, lambda: all(connector.topics.get(f"crm.table.load{n}") for n in range(2)))
    connector.pipeline.end_scans()


@pytest.mark.parametrize(
    ("setting", "ids"),
    [
        ({"on_duplicate_key": "keep_one"}, [1, 2, 3, 4] * 3),
        ({"on_bad_row": "dead_letter"}, [1, 2, 3, 4, *[None] * 4]),
    ],
)
def test_a_commit_with_more_rows_than_events_is_not_split(tmp_path, monkeypatch, setting, ids):
    monkeypatch.setattr(turns, "_TURN_SECONDS", 0)
    monkeypatch.setattr(ScanOptions, "max_rows", 1)
    for name in "ab":
        write(tmp_path / f"{name}.lance", rows([0]))
    connector = InMemory(tmp_path, SETTINGS | setting)
    connector.run()
    for name in "ab":
        write(tmp_path / f"{name}.lance", rows(ids))
    ends = [step.checkpoint.offsets for step in connector.steps(take_turns=True) if step.whole]
    opened = [offset.transaction for offsets in ends for offset in offsets.values() if offset.transaction]
    assert not any(open.counts for open in opened)
    assert [set(connector.published.replay(f"table.{name}")) for name in "ab"] == [{0, 1, 2, 3, 4}] * 2


@pytest.mark.parametrize("take_turns", [False, True])
def test_a_table_that_halts_is_held_and_goes_on_once_it_is_fixed(tmp_path, take_turns):
    write(tmp_path / "a.lance", rows([1, 1]))
    write(tmp_path / "b.lance", rows([1]))
    write(tmp_path / "keyless.lance", {"x": [1]})
    connector = InMemory(tmp_path, SETTINGS)
    list(connector.steps(take_turns=take_turns, hold_partitions=True))
    assert connector.pipeline.state.held.keys() == {"a", "keyless"}
    assert [event["source"]["table"] for event in connector.published.events()] == ["b"]

    write(tmp_path / "b.lance", rows([2]))
    list(
        connector.steps(
            {"on_duplicate_key": "keep_one", "source.key": {"a": ["id"], "b": ["id"], "keyless": ["x"]}},
            hold_partitions=True,
        )
    )
    assert not connector.pipeline.state.held
    published = connector.published.check(interleaved=True)
    assert [set(published.replay(f"table.{name}")) for name in ("a", "b", "keyless")] == [{1}, {1, 2}, {1}]


def test_a_resnapshot_ends_the_gap_of_its_own_table_only_and_publishes_it_once(tmp_path):
    for name in "ab":
        write(tmp_path / f"{name}.lance", rows([1, 2]))
    connector = InMemory(tmp_path, SETTINGS)
    connector.run()
    for name in "ab":
        write(tmp_path / f"{name}.lance", rows([2, 3], 1), mode="overwrite")
        write(tmp_path / f"{name}.lance", rows([4])).cleanup_old_versions(retain_versions=1)
    with pytest.raises(Gap, match="omnifeed resnapshot"):
        connector.run()
    list(connector.steps(requests=[Request("r", Trigger.RESNAPSHOT_ASKED, ("a",))], hold_partitions=True))
    assert connector.pipeline.state.held.keys() == {"b"}
    later = connector.published.check().events()[4:]
    assert [(e["source"]["table"], e["op"], e["source"]["reason"]) for e in later] == [
        ("a", op, "resnapshot") for op in "drrr"
    ]
    assert connector.published.checkpoint["requests"] == ["r"]
