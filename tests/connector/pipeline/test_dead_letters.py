"""`on_bad_row: dead_letter`: rows that cannot be published are absent from their topic, and each gets a dead letter."""

import json
import random
from collections import Counter
from datetime import timedelta
from itertools import islice

import lance
import pyarrow as pa
import pytest

from omnifeed.connector import subscribe
from omnifeed.connector.state.phases import Trigger
from omnifeed.connector.state.state import Request
from tests.support.cli import Connector, Samples, omnifeed
from tests.support.memory import InMemory
from tests.support.tables import merge, summary, write
from tests.support.topics import Published
from tests.support.writer import GraphWriter

SETTINGS = {"source.key": ["id"], "on_bad_row": "dead_letter", "start": "beginning"}
LIMIT = 5000
HALF, HUGE = "h" * 3000, "H" * 9000  # One `HALF` fits in a record, and two do not.
SCHEMA = pa.schema([("id", pa.int64()), ("n", pa.int64()), ("text", pa.string())])
FAR = 2**62  # In seconds. As Kafka Connect's milliseconds it overflows.


@pytest.fixture
def path(tmp_path):
    return tmp_path / "t.lance"


def rows(*values):
    return pa.Table.from_pylist([dict(zip(SCHEMA.names, row, strict=True)) for row in values], SCHEMA)


def in_memory(path, settings=None):
    memory = InMemory(path, SETTINGS | (settings or {}))
    memory.max_bytes = LIMIT
    return memory


def letters(published):
    return [(v["commit_id"], v["reason"], v["key"]["id"]) for v in published.values("dead-letter")]


def is_bad(row):
    return row["id"] is None or len(row["text"]) > LIMIT


def letter_for(version, row):
    return str(version), "null_key" if row["id"] is None else "oversized", row["id"]


def run_with_restarts(memory, rng, request=None):
    while sum(1 for _ in islice(memory.steps(requests=[request] if request else ()), rng.randint(1, 4))):
        pass


def ask(memory, trigger, id="request"):
    return Request(id, trigger, tuple(memory.committed.streams))


def write_at_random(path, rng, numbers):
    """`n` is new in every row that is written, so brute force can tell rows apart without their keys."""
    ids = rng.sample(range(8), rng.randint(1, 5))
    new = [(id, next(numbers), rng.choice(["a", "b", HALF, HALF, HUGE])) for id in ids]
    kind = (
        rng.choice(["merge", "merge", "merge", "nulls", "delete", "compact"]) if path.exists() else "create"
    )
    if kind == "create":
        write(path, rows(*new, (None, next(numbers), "a")))
    elif kind == "merge":
        merge(path, rows(*new))
    elif kind == "nulls":
        write(path, rows(*[(None, n, text) for _, n, text in new[:2]]))
    elif kind == "delete":
        lance.dataset(path).delete(f"n % 3 = {rng.randrange(3)}")
    else:
        lance.dataset(path).optimize.compact_files()


def brute_force(path):
    """Every event as (version, op, before, after), and every dead letter."""
    events, expected, old = [], [], []
    for version in range(1, lance.dataset(path).version + 1):
        new = lance.dataset(path, version=version).to_table().to_pylist()
        expected += [letter_for(version, row) for row in new if is_bad(row) and row not in old]
        was, now = ({row["id"]: row for row in side if not is_bad(row)} for side in (old, new))
        for id in sorted(was.keys() | now.keys()):
            before, after = was.get(id), now.get(id)
            if before != after and before and after and len(before["text"] + after["text"]) > LIMIT:
                events += [(str(version), "d", before, None), (str(version), "c", None, after)]
            elif before != after:
                events.append((str(version), "d" if not after else "u" if before else "c", before, after))
        old = new
    return events, expected


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.slow
def test_random_histories_with_restarts_equal_brute_force(path, seed):
    rng, numbers = random.Random(seed), iter(range(1000))
    for _ in range(10):
        write_at_random(path, rng, numbers)
    events, expected = brute_force(path)
    head = lance.dataset(path)
    bad = Counter(letter_for(head.version, row) for row in head.to_table().to_pylist() if is_bad(row))
    good = {row["id"]: row for row in head.to_table().to_pylist() if not is_bad(row)}
    small = {"kafka.max_transaction_events": rng.choice([1, 2, 3, 100])}

    run_with_restarts(memory := in_memory(path, small), rng)
    published = memory.published.check()
    assert [
        (e["source"]["commit_id"], e["op"], e["before"], e["after"]) for e in published.events()
    ] == events
    assert [e["source"]["seq"] for e in published.events()] == list(range(1, len(events) + 1))
    assert Counter(letters(published)) == Counter(expected)

    run_with_restarts(memory, rng, ask(memory, Trigger.REPAIR_ASKED))
    assert (len(memory.published.events()), len(letters(memory.published))) == (len(events), len(expected))

    run_with_restarts(memory := in_memory(path, small | {"start": "snapshot"}), rng)
    assert (memory.published.check().replay("table.t"), Counter(letters(memory.published))) == (good, bad)
    assert {event["op"] for event in memory.published.events()} <= {"r"}

    for topic in ("crm.table.t", "crm.dead-letter"):
        memory.topics[topic] = []
    run_with_restarts(memory, rng, ask(memory, Trigger.REPAIR_ASKED))
    assert (memory.published.replay("table.t"), Counter(letters(memory.published))) == (good, bad)


@pytest.mark.parametrize("trigger", [Trigger.RESNAPSHOT_ASKED, Trigger.REPAIR_ASKED])
def test_a_row_that_went_bad_unseen_is_deleted_and_comes_back_under_a_higher_limit(path, trigger):
    write(path, rows((1, 0, "a"), (2, 0, "b")))
    (memory := in_memory(path)).run()
    older = memory.copy().topics
    merge(path, rows((1, 1, HUGE)))
    memory.run()
    memory.topics = older
    run_with_restarts(memory, random.Random(0), ask(memory, trigger))
    assert memory.published.check().replay("table.t").keys() == {2}
    assert letters(memory.published) == [("2", "oversized", 1)]
    memory.max_bytes = 10 * LIMIT
    run_with_restarts(memory, random.Random(0), ask(memory, trigger, "second"))
    assert memory.published.check().replay("table.t")[1]["text"] == HUGE


@pytest.mark.parametrize("earlier", [{"max_bytes": 10 * LIMIT}, {"settings": {"on_oversized": "omit"}}])
def test_a_row_that_was_published_under_other_limits_does_not_stay(path, earlier):
    write(path, rows((1, 0, HUGE), (2, 0, HUGE), (3, 0, HUGE)))
    memory = in_memory(path)
    memory.max_bytes = earlier.get("max_bytes", LIMIT)
    memory.run(earlier.get("settings"))
    merge(path, rows((1, 1, HUGE), (2, 1, "fixed")))
    lance.dataset(path).delete("id = 3")
    memory.max_bytes = LIMIT
    memory.run()
    events = memory.published.check().events()
    assert summary(events) == "c1 c2 c3 d1 d2 c2 d3"
    assert (events[3]["before"], events[3]["source"]["omitted"]) == (
        {"id": 1, "n": None, "text": None},
        ["n", "text"],
    )
    assert letters(memory.published) == [("2", "oversized", 1)]


@pytest.mark.slow
def test_after_a_gap_a_diff_follows_the_same_rules(path):
    write(path, rows((1, 0, "a"), (2, 0, HUGE), (3, 0, HALF), (4, 0, HUGE), (None, 0, "e")))
    (memory := in_memory(path, {"on_gap": "diff", "kafka.max_transaction_events": 1})).run()
    merge(path, rows((1, 1, HUGE), (2, 1, "fixed"), (3, 1, HALF)))
    write(path, rows((5, 0, HUGE)))
    lance.dataset(path).optimize.compact_files()
    lance.dataset(path).cleanup_old_versions(timedelta(0), delete_unverified=True)
    run_with_restarts(memory, random.Random(0))
    assert summary(memory.published.check().events()) == "c1 c3 d1 c2 d3 c3"
    assert [id for *_, id in letters(memory.published)] == [2, 4, None, 1, 5]


@pytest.mark.parametrize(("first_limit", "wanted"), [(LIMIT, "c2"), (2 * LIMIT, "c1 c2 d1")])
def test_without_a_key_an_oversized_row_is_deleted_only_if_it_was_published(path, first_limit, wanted):
    write(path, rows((1, 0, "x" * LIMIT)))
    write(path, rows((2, 0, "b")))
    memory = in_memory(path, {"source.key": "none"})
    memory.max_bytes = first_limit
    memory.run()
    lance.dataset(path).delete("id = 1")
    memory.max_bytes = LIMIT
    run_with_restarts(memory, random.Random(0))
    assert summary(memory.published.check().events()) == wanted


def test_without_a_key_each_copy_of_a_bad_row_gets_one_dead_letter(path):
    write(path, {"text": ["a", HUGE, HUGE, "a", HUGE + "!"]}).delete("text LIKE '%!'")
    memory, rng = in_memory(path, {"source.key": "none", "kafka.max_transaction_events": 1}), random.Random(0)
    run_with_restarts(memory, rng)
    for lost, expected in ((None, 3), ("crm.dead-letter", 2)):
        memory.topics.pop(lost, None)
        run_with_restarts(memory, rng, ask(memory, Trigger.RESNAPSHOT_ASKED, str(lost)))
        assert summary(memory.published.events(), "text") == "ca ca"
        assert len(memory.published.values("dead-letter")) == expected


def test_a_subscriber_logs_each_dead_letter(path, caplog):
    write(path, rows((1, 0, HUGE), (None, 0, "b"), (3, 0, "c")))
    with subscribe(
        path, follow=False, settings={"source": {"key": ["id"]}, "on_bad_row": "dead_letter"}
    ) as batches:
        assert [id for batch in batches for id in batch.upserts["id"].to_pylist()] == [1, 3]
    assert caplog.text.count('Dead letter: {"reason":"null_key"') == 1


def test_deleting_a_good_and_a_bad_row_of_one_key_deletes_the_key(path):
    write(path, rows((1, 0, "a"), (2, 0, "b")))
    write(path, rows((1, 1, HUGE))).delete("id = 1")
    (memory := in_memory(path, {"on_duplicate_key": "keep_one"})).run()
    assert memory.published.check().replay("table.t").keys() == {2}


def test_a_halted_snapshot_goes_on_and_marks_its_last_good_row(path):
    write(path, rows((1, 0, "a"), (2, 0, HUGE), (3, 0, "c"), (4, 0, HUGE)))
    memory = in_memory(path, {"start": "snapshot"})
    with pytest.raises(Exception, match="set `on_bad_row: dead_letter`"):
        memory.run({"on_bad_row": "stop"})
    memory.run()
    events = memory.published.check().events()
    assert [(e["after"]["id"], e["source"]["snapshot"]) for e in events] == [(1, "true"), (3, "last")]


def test_a_graphs_rows_are_left_out_too_and_a_long_key_is_cut_short(tmp_path):
    graph = GraphWriter(tmp_path / "g.omni", {"Doc": {"body": pa.string()}})
    graph.commit(append={"Doc": [{"id": "a", "body": "small"}, {"id": "k" * 40_000}]})
    graph.commit(upsert={"Doc": [{"id": "a", "body": HUGE}]})
    memory = in_memory(graph.path, {"source.key": []})
    memory.run()
    assert summary(memory.published.check().events()) == "ca da"
    assert [(reason, len(id)) for _, reason, id in letters(memory.published)] == [
        ("oversized", 201),
        ("oversized", 1),
    ]


def test_changes_logs_each_dead_letter_or_prints_it_with_keys(path):
    times = pa.array([0, FAR, 0, 0], pa.timestamp("s"))
    write(path, {"id": [1, 2, None, 4], "at": times, "secret": ["s3cret"] * 4})
    merge(path, {"id": [1, 2], "at": times[1:3], "secret": ["s3cret"] * 2})
    settings = SETTINGS | {"format": "debezium-schema", "select.mask": ["t.secret"]}
    result = omnifeed("changes", path, settings=settings)
    assert summary([line["payload"] for line in result.lines]) == "c1 c4 d1 c2"
    logged = [
        json.loads(m.partition(": ")[2]) for m in result.messages.splitlines() if m.startswith("Dead letter")
    ]
    assert [(v["reason"], v["key"], v["row_address"]) for v in logged] == [
        *(("unencodable", "****", None), ("null_key", "****", 2), ("unencodable", "****", None))
    ]
    assert "s3cret" not in result.stderr
    printed = omnifeed("changes", path, "--keys", settings=settings).lines
    assert [r["value"]["key"] for r in printed if r["topic"] == "t.dead-letter"] == [
        {"id": id} for id in (2, None, 1)
    ]
    lance.dataset(path).delete("id IS NULL")
    said = omnifeed("export", path, settings=settings).stdout
    assert said.count("\n") == 3
    said = omnifeed(
        "changes", path, "--start", "snapshot", settings=settings | {"on_bad_row": "stop"}, status=3
    )
    assert "The record for t **** cannot be encoded" in said.messages
    unmasked = settings | {"on_bad_row": "stop", "select.mask": []}
    said = omnifeed("changes", path, "--start", "snapshot", settings=unmasked, status=3)
    assert "The record for t 1 cannot be encoded: a timestamp is too far" in said.messages


@pytest.mark.parametrize("format", ["debezium", "debezium-schema", "upsert", "omnigraph"])
def test_on_kafka_every_format_counts_dead_letters_and_verify_agrees(path, kafka, name, tmp_path, format):
    big = "x" * 30_000
    write(path, rows((1, 0, "a"), (2, 0, big), (None, 0, "c"), (4, 0, "d")))
    merge(path, rows((1, 1, big), (2, 1, "fixed")))
    settings = {"format": format, "kafka.partitions": 1, "kafka.topic_config": {"max.message.bytes": 20_000}}
    connector = Connector(path, kafka.brokers, name, SETTINGS | settings)
    if format == "debezium":
        said = connector("check").stdout
        assert all(
            part in said for part in ("5 can be created", "2 events can be published, with 2 dead letters")
        )
    connector.once("--stats", tmp_path / "stats")
    published, counted = Published(connector), Samples((tmp_path / "stats").read_text())
    assert letters(published) == [("1", "oversized", 2), ("1", "null_key", None), ("2", "oversized", 1)]
    assert [counted("dead_letters_total", reason=r, type="t") for r in ("oversized", "null_key")] == [2, 1]
    assert [marker["event_count"] for marker in published.values("transaction")[1::2]] == [2, 2]
    (topic,) = connector("verify", "--json", settings={"on_bad_row": "stop"}).lines[0]["topics"]
    assert (topic["rows"], topic["dead_lettered"]) == (4, 2)
