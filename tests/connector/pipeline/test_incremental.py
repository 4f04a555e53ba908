"""Snapshots between live commits, against brute force: while tables are written, cleaned up, and the connector crashes."""

import random
from collections import Counter
from datetime import timedelta
from functools import partial
from itertools import count

import lance
import pyarrow as pa
import pytest

from omnifeed.connector.incremental import deletes, rows
from omnifeed.connector.sinks.sink import EventBatch
from omnifeed.connector.state.phases import Trigger
from omnifeed.connector.state.state import Request
from tests.support.memory import InMemory
from tests.support.tables import merge, write
from tests.support.writer import GraphWriter

CHUNKS = {"snapshot.incremental": True, "kafka.max_transaction_events": 3}
TOPIC = "table.t"


class Table:
    """Its ids are even at first, so that inserts fall between them. `versions` has the rows as pylance reads them."""

    def __init__(self, folder, rng, size=14):
        self.path, self._rng, self._numbers, self.versions = folder / "t.lance", rng, count(), {}
        write(self.path, self._rows(rng.sample(range(0, 2 * size, 2), size)), max_rows_per_file=5)
        self._ids = range(2 * size)
        self._note()

    @property
    def head(self):
        return self.versions[max(self.versions)]

    def change(self):
        self._rng.choice([self.upsert, self.upsert, self.delete, self.change_the_secret, self.compact])()
        self._note()

    def upsert(self, ids=None):
        merge(self.path, self._rows(ids or self._rng.sample(self._ids, 4)))
        self._note()

    def delete(self, ids=None):
        lance.dataset(self.path).delete(self._among(ids or self._rng.sample(self._ids, 3)))
        self._note()

    def change_the_secret(self):
        lance.dataset(self.path).update({"secret": "secret + 1"}, self._among(self._rng.sample(self._ids, 6)))

    def compact(self):
        lance.dataset(self.path).optimize.compact_files(num_threads=1)

    def clean_up_before(self, version):
        dataset = lance.dataset(self.path)
        kept = dataset.version - version + 1
        dataset.cleanup_old_versions(timedelta(0), retain_versions=kept, delete_unverified=True)

    def _among(self, ids):
        return f"id IN ({', '.join(map(str, ids))})"

    def _rows(self, ids):
        numbers = [next(self._numbers) for _ in ids]
        return {"id": ids, "n": numbers, "tag": [self._rng.choice("abc") for _ in ids], "secret": numbers}

    def _note(self):
        dataset = lance.dataset(self.path)
        for version in range(len(self.versions) + 1, dataset.version + 1):
            found = dataset.checkout_version(version).to_table(columns=["id", "n", "tag"]).to_pylist()
            self.versions[version] = {row["id"]: row for row in found}


def connected(table, **settings):
    base = {"source.key": ["id"], "select.exclude_properties": ["t.secret"]}
    return InMemory(table.path.parent, CHUNKS | base | settings)


def asking(where=None, stream="t", id="asked"):
    return [Request(id, Trigger.SOME_ROWS_ASKED if where else Trigger.RESNAPSHOT_ASKED, (stream,), where)]


def play(connector, requests, between, rng, crash_chance):
    """Calls `between` after each step, saying whether it was a chunk. A crash starts a new process from what was committed."""
    while True:
        for step in connector.steps(requests=requests):
            between(
                any(isinstance(record, EventBatch) for record in step.records)
                and not step.commits
                and step.whole
            )
            if rng.random() < crash_chance:
                connector.pipeline.end_scans()
                break
        else:
            return


def is_chunk(event):
    return event["transaction"]["id"].startswith("snapshot:")


def id_of(event):
    return (event["after"] or event["before"])["id"]


def leave_stale_keys(connector, table):
    """The topic gets rows that the table has since lost without an event."""
    connector.run()
    kept = list(connector.topics[f"crm.{TOPIC}"])
    lost = sorted(table.head)[::2]
    table.delete(lost)
    markers = list(connector.topics["crm.transaction"])
    connector.run()
    connector.topics[f"crm.{TOPIC}"], connector.topics["crm.transaction"] = kept, markers
    return lost


def judge(events, versions, shows=lambda row: True):
    """Each chunk must agree with the version of the last commit before it. Returns the ids of its rows."""
    sent, at = [], 0
    for event in events:
        version = int(event["source"]["commit_id"])
        assert version >= at
        at, row = version, versions[version].get(id_of(event))
        row = row if row and shows(row) else None
        if is_chunk(event) and event["op"] == "r":
            assert event["source"]["snapshot"] == "incremental"
            assert event["after"] == row
            sent.append(row["id"])
        elif is_chunk(event):
            assert event["op"] == "d" and (row is None or row["tag"] != event["before"]["tag"])
    assert sent == sorted(set(sent)), "a row was sent twice"
    return sent


def always_there(versions, since, shows=lambda row: True):
    shown = [{id for id, row in rows.items() if shows(row)} for at, rows in versions.items() if at >= since]
    return set.intersection(*shown)


CASES = {
    "resnapshot": ({}, None, lambda row: True),
    "filter": ({"select.where": {"t": "tag != 'a'"}}, None, lambda row: row["tag"] != "a"),
    "routing": ({"kafka.partition_by": {"t": ["tag"]}, "kafka.partitions": 3}, None, lambda row: True),
    "where": ({}, "tag != 'b'", lambda row: row["tag"] != "b"),
    "newly selected": ({}, None, lambda row: True),
}


@pytest.mark.parametrize(("seed", "crash_chance"), [(1, 0), (2, 0.2), (3, 1)])
@pytest.mark.parametrize("case", CASES)
def test_no_chunk_overwrites_a_newer_change_and_no_row_is_missed(tmp_path, case, seed, crash_chance):
    (settings, where, shows), rng = CASES[case], random.Random(f"{case} {seed}")
    table = Table(tmp_path, rng)
    connector, requests = connected(table, **settings), asking(where)
    if case == "newly selected":
        write(tmp_path / "other.lance", {"id": [1]})
        connector.run({"select.types": ["other"]})
        requests = []
    elif where:
        connector.run()
    else:
        leave_stale_keys(connector, table)
    before, since = connector.committed.seq, max(table.versions)

    def between(was_chunk):
        offset = connector.committed.offsets.get("t")
        if offset and not offset.transaction and rng.random() < 0.25:
            table.clean_up_before(offset.commit.version)
        for _ in range(rng.randint(1, 2) if was_chunk else 0):
            table.change()

    play(connector, requests, between, rng, crash_chance)
    connector.run()
    published = connector.published.check()
    events = [event for event in published.events(TOPIC) if event["source"]["seq"] > before]
    assert set(judge(events, table.versions, shows)) >= always_there(table.versions, since, shows)
    expected = [row for row in table.head.values() if where or shows(row)]
    assert sorted(published.replay(TOPIC).values(), key=lambda row: row["id"]) == sorted(
        expected, key=lambda row: row["id"]
    )
    kinds = [is_chunk(event) for event in events]
    assert False in kinds[kinds.index(True) : len(kinds) - kinds[::-1].index(True)], "no commit came between"
    assert not connector.committed.unfinished and not connector.committed.streams["t"].partial


def after_the_first_chunk(connector, requests, act):
    """One process, so that it keeps its pin. Returns the events from the request on."""
    before, has_acted = connector.committed.seq, False
    for _ in connector.steps(requests=requests):
        if not has_acted and connector.committed.seq > before:
            has_acted = True
            act()
    assert has_acted
    return [event for event in connector.published.check().events() if event["source"]["seq"] > before]


@pytest.fixture
def table(tmp_path):
    return Table(tmp_path, random.Random(0))


def test_a_chunk_is_one_step_with_its_markers(table):
    connector = connected(table)
    connector.run()
    first = connector.published.events()
    assert [event["source"]["snapshot"] for event in first] == ["true"] * 13 + ["last"]
    steps = [step for step in connector.steps(requests=asking()) if step.records]
    assert [(s.records[0].value["status"], s.records[-1].value["status"]) for s in steps] == [
        ("BEGIN", "END")
    ] * 5
    assert {event["source"]["reason"] for event in connector.published.events()[14:]} == {"resnapshot"}


def test_a_key_that_comes_back_after_the_comparison_is_not_deleted(table):
    connector = connected(table)
    lost = leave_stale_keys(connector, table)
    events = after_the_first_chunk(connector, asking(), partial(table.upsert, lost))
    assert Counter(event["op"] for event in events)["d"] == 3
    assert connector.published.replay(TOPIC) == table.head


def test_with_too_many_new_keys_it_goes_on_as_an_ordinary_snapshot(table, monkeypatch):
    monkeypatch.setattr(deletes, "_MOST_KEYS", 2)
    connector = connected(table)
    leave_stale_keys(connector, table)
    events = after_the_first_chunk(connector, asking(), partial(table.upsert, [1, 3, 5]))
    assert events[-1]["source"]["snapshot"] == "last"
    assert connector.published.replay(TOPIC) == table.head


def test_more_changes_than_fit_in_memory_take_another_pin(table, monkeypatch):
    monkeypatch.setattr(rows, "_MOST_BYTES", 100)
    connector = connected(table)
    connector.run()
    events = after_the_first_chunk(connector, asking(), partial(table.upsert, sorted(table.head)))
    assert judge(events, table.versions) == sorted(table.head)


def test_a_change_that_gives_no_event_is_in_the_chunk(table):
    connector = connected(table, **{"select.ops": ["insert", "delete"]})
    connector.run()
    events = after_the_first_chunk(connector, asking(), partial(table.upsert, [20, 26]))
    assert all(map(is_chunk, events)) and judge(events, table.versions) == sorted(table.head)
    assert connector.published.replay(TOPIC) == table.head


def test_the_values_of_a_column_that_was_dropped_and_added_again_do_not_come_back(table):
    def act():
        lance.dataset(table.path).drop_columns(["tag"])
        lance.dataset(table.path).add_columns(pa.field("tag", pa.string()))

    connector = connected(table, on_schema_change="announce", **{"select.exclude_properties": []})
    connector.run()
    events = after_the_first_chunk(connector, asking(), act)
    assert [event["after"]["tag"] for event in events[3:]] == [None] * 11


def test_a_condition_that_no_longer_fits_sends_the_remaining_rows(table, caplog):
    connector = connected(table, on_schema_change="announce")
    connector.run()
    events = after_the_first_chunk(
        connector, asking("n >= 0"), lambda: lance.dataset(table.path).drop_columns(["n"])
    )
    assert list(map(id_of, events)) == sorted(table.head)
    assert "All its remaining rows are sent again" in caplog.text


def test_a_request_cannot_choose_rows_by_a_hidden_value(table):
    connector = connected(table)
    connector.run()
    list(connector.steps(requests=asking("secret < 3")))
    assert list(map(id_of, connector.published.events()[14:])) == sorted(table.head)


def test_a_condition_is_about_the_row_that_is_kept_of_a_repeated_key(table):
    write(table.path, {"id": [0], "n": [-1], "tag": ["z"], "secret": [0]})
    connector = connected(table, on_duplicate_key="keep_one")
    connector.run()
    list(connector.steps(requests=asking("id <= 2 AND n >= 0")))
    assert list(map(id_of, connector.published.events()[14:])) == [2]


def test_a_resnapshot_gets_past_a_cleanup_of_the_checkpoints_version(table):
    connector = connected(table)
    connector.run()
    table.upsert()
    table.delete([0])
    table.upsert()
    table.clean_up_before(max(table.versions))
    list(connector.steps(requests=asking()))
    assert connector.published.check().replay(TOPIC) == table.head


@pytest.mark.parametrize("settings", [{"snapshot.incremental": False}, {"source.key": "none"}], ids=str)
def test_without_the_setting_or_a_key_there_are_no_chunks(table, settings):
    write(table.path.with_name("other.lance"), {"id": [1]})
    table.upsert()
    connector = connected(table, **settings)
    connector.run({"select.types": ["other"]})
    list(connector.steps(requests=asking()))
    labels = {event["source"]["snapshot"] for event in connector.published.events(TOPIC)}
    assert "true" in labels and "incremental" not in labels


@pytest.mark.parametrize(("seed", "crash_chance"), [(1, 0), (2, 0.5)])
def test_a_new_type_and_a_new_view_of_a_graph_come_between_its_commits(tmp_path, seed, crash_chance):
    rng, named, numbers = random.Random(seed), {"name": pa.string()}, count()
    graph = GraphWriter(
        tmp_path / "g.omni", {"Person": named, "Company": named}, {"WorksAt": ("Person", "Company", {})}
    )
    people, companies, history = [f"p{n}" for n in range(9)], ["c0", "c1"], {}

    def nodes(ids):
        return [{"id": id, "name": f"name {next(numbers)}"} for id in ids]

    def commit(**writes):
        id = graph.commit(**writes)
        held = {
            name: {r["id"]: r for r in table.to_table().to_pylist()} for name, table in graph.datasets.items()
        }
        history[id] = held | {
            "jobs": {
                id: (held["Person"][e["src"]]["name"], held["Company"][e["dst"]]["name"])
                for id, e in held["WorksAt"].items()
            }
        }

    edges = [{"id": f"w{id}", "src": id, "dst": rng.choice(companies)} for id in people]
    commit(append={"Person": nodes(people), "Company": nodes(companies), "WorksAt": edges})
    connector = InMemory(graph.path, CHUNKS)
    connector.run({"select.types": ["Company"]})
    connector.settings |= {"select.types": ["Company", "Person"], "views": {"jobs": {"path": ["WorksAt"]}}}
    budget = iter(range(5))

    def between(was_chunk):
        if was_chunk and (number := next(budget, None)) is not None:
            gone = {"WorksAt": [f"w{rng.choice(people)}"]} if number % 2 else None
            commit(
                upsert={"Person": nodes(rng.sample(people, 2)), "Company": nodes([rng.choice(companies)])},
                delete=gone,
            )

    def image(table, row):
        return (
            tuple(value for name, value in row.items() if name.endswith("_name")) if table == "jobs" else row
        )

    play(connector, [], between, rng, crash_chance)
    connector.run()
    published = connector.published.check()
    chunks = [event for event in published.events()[2:] if is_chunk(event)]
    for event in chunks:
        source = event["source"]
        assert source["snapshot"] == "incremental"
        assert (
            image(source["table"], event["after"])
            == history[source["commit_id"]][source["table"]][id_of(event)]
        )
    assert len({event["source"]["commit_id"] for event in chunks}) > 1
    *_, head = history.values()
    assert published.replay("node.Person") == head["Person"]
    assert {id: image("jobs", row) for id, row in published.replay("view.jobs").items()} == head["jobs"]


def test_a_request_for_some_rows_overtakes_a_long_snapshot_of_a_graph(tmp_path):
    graph = GraphWriter(tmp_path / "g.omni", {"Person": {}, "Company": {}})
    graph.commit(
        append={"Person": [{"id": f"p{n}"} for n in range(9)], "Company": [{"id": "a"}, {"id": "b"}]}
    )
    connector = InMemory(graph.path, CHUNKS)
    connector.run()
    ids = {stream.name: id for id, stream in connector.committed.streams.items()}
    next(step for step in connector.steps(requests=asking(stream=ids["Person"])) if step.records)
    connector.operator.asked = asking("id = 'b'", ids["Company"], "later")
    while connector.pipeline.step():
        pass
    order = list(map(id_of, connector.published.check().events()[11:]))
    assert order.index("b") < order.index("p8") and sorted(order) == ["b", *(f"p{n}" for n in range(9))]
