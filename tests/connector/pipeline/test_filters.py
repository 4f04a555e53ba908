"""`select.where`: a replay of the topic is the filtered table."""

import json
import random
from collections import Counter

import lance
import numpy as np
import pyarrow as pa
import pytest

from omnifeed.store.errors import Halt, UsageError
from tests.connector.pipeline.test_every_source import Files, clean_up, connector, printed, source  # noqa: F401
from tests.support.cli import omnifeed
from tests.support.memory import InMemory
from tests.support.subscriber import KEYED, SMALL_BATCHES, Replica, outline
from tests.support.tables import changes, merge, summary, write
from tests.support.topics import Published
from tests.support.writer import GraphWriter

CONDITIONS = {
    "n >= 5": lambda row: row["n"] is not None and row["n"] >= 5,
    "n % 2 = 0 OR tag = 'a'": lambda row: row["tag"] == "a" or (row["n"] is not None and row["n"] % 2 == 0),
    "N IS NULL -- not yet scored": lambda row: row["n"] is None,
    "true": lambda row: True,
}
SCHEMA = pa.schema({"id": pa.int64(), "n": pa.int64(), "tag": pa.string()})


def where(sql, type="t", **more):
    return {"select.where": {type: sql}, **more}


def following(path, sql, more=None):
    return InMemory(path, {"source.key": ["id"], **where(sql), **(more or {})})


@pytest.fixture
def path(tmp_path):
    write(tmp_path / "t.lance", {"id": [1, 2, 3], "n": [1, 5, 9], "tag": ["a", "b", "c"]})
    return tmp_path / "t.lance"


@pytest.mark.slow
def test_rows_enter_and_leave_on_every_source(source):  # noqa: F811
    source.put(a=50, b=3, c=60)
    source.put(a=51, c=4)
    source.drop("b")
    settings = where("age >= 40", "Person")
    events = printed(source, settings=settings)
    assert summary(events) == "ca cc ua dc"
    assert all(image["age"] >= 40 for e in events for image in (e["before"], e["after"]) if image)
    hidden = settings | {"select.exclude_properties": ["Person.age"]}
    assert summary(printed(source, settings=hidden)) == "ca cc dc"
    assert summary(printed(source, settings=settings | {"select.ops": ["insert", "delete"]})) == "ca cc dc"
    assert summary(printed(source, "--start", "snapshot", settings=hidden)) == "ra"
    settings |= source.settings
    assert [line["data"]["id"] for line in omnifeed("export", source.uri, settings=settings).lines] == ["a"]
    log = omnifeed("log", source.uri, "--json", "-n", 3, settings=settings).lines
    assert [list(entry["changes"].get("Person", {}).values()) for entry in log] == [[], [0, 1, 1], [2, 0, 0]]


@pytest.mark.real_kafka
def test_verify_obeys_it_and_a_command_without_the_settings_does_not_lift_it(source, connector):  # noqa: F811
    old = where("age >= 2", "Person")
    connector.once(settings=old)
    connector("verify")
    source.put(a=7, c=1)
    connector.once(settings=where("age <> 2", "Person"))
    assert Published(connector).check().replay(source.topic).keys() == {"a", "c"}
    connector("verify")
    if isinstance(source, Files):
        assert "selection rules" in connector("reset", "--to", "snapshot", "--yes", status=2).messages
        assert "not the settings" in connector("resnapshot", "Person", settings=old, status=None).messages


def some_rows(rng, ids):
    rows = [{"id": id, "n": rng.choice([None, *range(10)]), "tag": rng.choice("ab")} for id in ids]
    return pa.Table.from_pylist(rows, SCHEMA)


def change_at_random(rng, path, repeats):
    dataset, step = lance.dataset(path), rng.randrange(6)
    if step == 0:
        dataset.delete(f"id % 4 = {rng.randrange(4)} AND tag = '{rng.choice('ab')}'")
    elif step == 1:
        dataset.update({"n": "(n + 3) % 10"}, f"id < {rng.randrange(12)}")
    elif step == 2:
        dataset.optimize.compact_files()
    elif repeats:
        write(path, some_rows(rng, rng.choices(range(12), k=5)))
    elif step == 3:  # Patches one column in place.
        patch = some_rows(rng, rng.sample(range(12), 6)).select(["id", "n"])
        dataset.merge_insert("id").when_matched_update_all().execute(patch)
    else:
        merge(path, some_rows(rng, rng.sample(range(12), 6)))


@pytest.mark.parametrize("order", ["key", "storage"])
@pytest.mark.parametrize("key", ["unique", "keep_one", "none"])
@pytest.mark.parametrize("seed", range(2))
@pytest.mark.slow
def test_a_replay_is_the_filtered_table_through_crashes_and_changes_of_the_filter(tmp_path, seed, key, order):
    rng, path = random.Random(f"{seed}{key}{order}"), tmp_path / "t.lance"
    write(path, some_rows(rng, range(8)), max_rows_per_file=3)
    settings = {"source.key": "none" if key == "none" else ["id"], "kafka.max_transaction_events": 2}
    settings |= {"snapshot.order": order, "on_duplicate_key": "keep_one" if key == "keep_one" else "stop"}
    memory = InMemory(path, settings | {"select.exclude_properties": ["t.n"] * seed})
    sql = rng.choice(list(CONDITIONS))
    for _ in range(8):
        change_at_random(rng, path, repeats=key != "unique")
        memory.run(where(sql), steps=rng.randrange(1, 4))
        sql = rng.choice([sql, rng.choice(list(CONDITIONS))])
        memory.run(where(sql))
        rows = [row for row in lance.dataset(path).to_table().to_pylist() if CONDITIONS[sql](row)]
        rows = [{name: row[name] for name in row if not (seed and name == "n")} for row in rows]
        if key == "none":
            assert memory.published.copies("table.t") == Counter(json.dumps(r, sort_keys=True) for r in rows)
        else:
            replayed = memory.published.replay("table.t")
            assert replayed.keys() == {row["id"] for row in rows}
            assert all(row in rows for row in replayed.values())
    memory.published.check()


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.slow
def test_a_view_joins_only_the_rows_that_pass(tmp_path, seed):
    rng = random.Random(seed)
    graph = GraphWriter(tmp_path / "g.omni", {"P": {"age": pa.int32()}}, {"K": ["P", "P", {"w": pa.int32()}]})
    memory = InMemory(graph.path, {"views": {"v": {"path": ["K"], "properties": []}}, "select.types": ["v"]})
    ages, edges = {}, {}
    for turn in range(5):
        people = [{"id": id, "age": rng.randrange(9)} for id in rng.sample("abcd", 2 if turn else 4)]
        knows = [
            {"id": id, "src": rng.choice("abcd"), "dst": rng.choice("abcd"), "w": rng.randrange(4)}
            for id in rng.sample("stuvwxyz", 2 if turn else 8)
        ]
        graph.commit(upsert={"P": people, "K": knows})
        ages |= {person["id"]: person["age"] for person in people}
        edges |= {edge["id"]: edge for edge in knows}
        least = 2 if turn < 3 else 4
        memory.run({"select.where": {"P": f"age >= {least}", "K": "w > 0"}})
        expected = {id for id, e in edges.items() if e["w"] and min(ages[e["src"]], ages[e["dst"]]) >= least}
        assert memory.published.replay("view.v").keys() == expected


@pytest.mark.parametrize(
    ("sql", "message"),
    [
        ("", "empty"),
        ("nope > 1", "nope"),
        ("n >", "cannot be used"),
        ("n", "boolean"),
        ("n > 1 tag", "cannot be used"),
        ("n > 1) OR (true", "parentheses"),
        ("n > 1; DROP TABLE t", "cannot be used"),
        ("tag = 'a", "not closed"),
        ("\"tag\" = 'a'", "as text"),
        ("NOW() > timestamp '2020-01-01 00:00:00'", "changes by itself"),
        ("`now`() IS NULL", "changes by itself"),
        ("current_date IS NULL", "changes by itself"),
        ("random /* so */ () < 0.5", "changes by itself"),
        ("_rowid < 2", "where a row is stored"),
    ],
)
def test_a_bad_condition_is_refused_at_the_start(path, sql, message):
    result = changes(path, settings=where(sql), status=2)
    assert message in result.messages
    assert "select.where" in result.messages and ".rs:" not in result.messages


def test_text_stays_text_and_paths_reach_into_structs(tmp_path):
    rows = {"id": [1, 2, 3], "now": ["now()", "it's (", "x"], "a b": [{"t": 1}, None, {"t": 2}]}
    write(path := tmp_path / "t.lance", rows)
    for sql, expected in {
        "now = 'now()'": "c1",
        "now = 'it''s ('": "c2",
        "`a b`.t > 1": "c3",
        "false": "",
    }.items():
        assert summary(changes(path, settings=where(sql)).lines) == expected
    assert "matches nothing" in changes(path, settings=where("true", "other"), status=2).messages


@pytest.mark.parametrize("change", ["rename", "drop", "retype"])
def test_a_schema_change_that_breaks_it_halts_until_it_is_rewritten(path, change):
    memory = following(path, "n >= 5")
    memory.run()
    merge(path, {"id": [1], "n": [7], "tag": ["a"]})
    if change == "rename":
        lance.dataset(path).alter_columns({"path": "n", "name": "score"})
    elif change == "drop":
        lance.dataset(path).drop_columns(["n"])
    else:
        write(path, {"id": [1, 2, 3], "n": [[7], [5], [9]], "tag": ["a", "b", "c"]}, "overwrite")
    for _ in range(2):
        with pytest.raises(Halt, match="no longer fits"):
            memory.run()
    assert summary(memory.published.events()) == "r2 r3 c1"
    with pytest.raises(UsageError, match="cannot be used"):
        memory.run(where("n >= 6"))
    memory.run(where({"rename": "score >= 6", "drop": "tag <> 'b'", "retype": "NOT array_has(n, 5)"}[change]))
    assert memory.published.check().replay("table.t").keys() == {1, 3}


def test_earlier_versions_follow_renames_and_lack_later_columns(path):
    lance.dataset(path).alter_columns({"path": "n", "name": "score"})
    lance.dataset(path).add_columns({"extra": "id = 1"})
    assert summary(changes(path, settings=where("score > 5 OR extra")).lines).split()[0] == "c3"
    memory = following(path, "score > 5 OR extra", {"start": "beginning"})
    memory.run()
    assert memory.published.replay("table.t").keys() == {1, 3}


@pytest.mark.parametrize("is_running", [True, False], ids=["running", "from the beginning"])
@pytest.mark.parametrize("change", ["replace", "trade"])
def test_a_column_that_takes_the_name_of_another_decides_from_then_on(tmp_path, change, is_running):
    write(path := tmp_path / "t.lance", {"id": [1, 2, 3], "n": [1, 5, 9], "m": [9, 5, 1]})
    memory = following(path, "n >= 5", {"start": "beginning", "on_schema_change": "announce"})
    if is_running:
        memory.run()
    if change == "replace":
        lance.dataset(path).drop_columns(["n"])
        lance.dataset(path).alter_columns({"path": "m", "name": "n"})
    else:
        lance.dataset(path).alter_columns({"path": "m", "name": "n"}, {"path": "n", "name": "m"})
    memory.run()
    assert memory.published.check().replay("table.t").keys() == {1, 2}
    if not is_running:
        assert summary(memory.published.events()).startswith("c1 c2")


def test_a_refusal_lists_the_fields_and_advises_no_double_quotes(tmp_path):
    write(path := tmp_path / "t.lance", {"id": [1], "größe": [1], "meta": [{"Tenant": "a"}]})
    assert "meta.Tenant" in changes(path, settings=where("meta.tenant = 'a'"), status=2).messages
    assert "double quotes" not in changes(path, settings=where("`GRÖßE` = 1"), status=2).messages


def test_a_column_that_is_dropped_and_added_again_is_reconciled(path):
    memory = following(path, "n >= 5", {"select.exclude_properties": ["t.n"]})
    memory.run()
    lance.dataset(path).drop_columns(["n"])
    lance.dataset(path).add_columns({"n": "nullif(id, 3) * 5"})
    memory.run()
    assert memory.published.replay("table.t").keys() == {1, 2}


def test_a_condition_that_fails_on_a_row_halts_without_showing_it(path):
    lance.dataset(path).update({"tag": "'7'"})
    memory = following(path, "CAST(tag AS int) > 1")
    memory.run()
    merge(path, {"id": [1], "n": [1], "tag": ["secret"]})
    with pytest.raises(Halt, match="fails on a row") as halt:
        memory.run()
    assert "secret" not in str(halt.value)
    memory.run(where("tag = '7'"))
    assert memory.published.check().replay("table.t").keys() == {2, 3}


def test_a_cleanup_is_a_gap_only_if_the_filtered_table_changed(path):
    memory = following(path, "n >= 5")
    memory.run()
    for n in (2, 3):
        merge(path, {"id": [1], "n": [n], "tag": ["a"]})
    clean_up(lance.dataset(path))
    memory.run()
    for rows in ({"id": [1], "n": [6], "tag": ["a"]}, {"id": [2], "n": [0], "tag": ["b"]}):
        merge(path, rows)
    clean_up(lance.dataset(path))
    with pytest.raises(Halt, match="on_gap"):
        memory.run()
    memory.run({"on_gap": "diff"})
    assert summary(memory.published.events()) == "r2 r3 c1 d2"


def test_get_and_subscribe(path):
    settings = {"source.key": ["id"], **where("n >= 5")}
    assert omnifeed("get", path, "t", 2, settings=settings).lines == [{"id": 2, "n": 5, "tag": "b"}]
    assert "matches select.where" in omnifeed("get", path, "t", 1, settings=settings, status=2).messages
    replica = Replica(path, KEYED | {"select": {"where": {"t": "n >= 5"}}})
    assert outline(replica.pull())[-1].endswith("+2 +3 end")
    merge(path, {"id": [1, 2], "n": [8, 0], "tag": ["a", "b"]})
    replica.pull()
    assert replica.types["t"].keys() == {(1,), (3,)}
    assert summary(omnifeed("get", path, "t", 2, "--history", settings=settings).lines) == "c2 d2"
    replica.pull(settings={"select": {"where": {"t": "n < 9"}}})
    assert replica.types["t"].keys() == {(1,), (2,)}


@pytest.mark.parametrize("policy", ["stop", "keep_one"])
@pytest.mark.parametrize("seed", range(2))
@pytest.mark.slow
def test_a_subscriber_holds_the_filtered_table_wherever_it_stops(tmp_path, seed, policy):
    rng, path = random.Random(f"{seed}{policy}"), tmp_path / "t.lance"
    write(path, some_rows(rng, range(8)), max_rows_per_file=3)
    replica = Replica(path, KEYED | SMALL_BATCHES | {"on_duplicate_key": policy, "on_bad_row": "dead_letter"})
    sql = rng.choice(list(CONDITIONS))
    for _ in range(6):
        change_at_random(rng, path, repeats=policy == "keep_one")
        replica.pull(rng.randrange(1, 3), {"select": {"where": {"t": sql}}})
        sql = rng.choice([sql, rng.choice(list(CONDITIONS))])
        replica.pull(settings={"select": {"where": {"t": sql}}})
        rows = [row for row in lance.dataset(path).to_table().to_pylist() if CONDITIONS[sql](row)]
        held = replica.types.get("t", {})
        assert held.keys() == {(row["id"],) for row in rows} and all(row in rows for row in held.values())


@pytest.mark.parametrize("read", ["key", "storage", "commit", "backfill"])
@pytest.mark.parametrize("key", [["id"], "none"], ids=["keyed", "keyless"])
def test_a_filter_that_passes_one_row_in_a_hundred_reads_no_other_vector(tmp_path, read, key):
    count, width, path = 3000, 768, tmp_path / "t.lance"
    vectors = pa.FixedSizeListArray.from_arrays(np.random.default_rng(0).random(count * width, "f"), width)
    rows = pa.table({"id": np.arange(count), "n": np.arange(count) % 100, "vector": vectors})
    write(path, rows[:0] if read == "commit" else rows.drop_columns(["vector"] if read == "backfill" else []))
    order = "storage" if read == "storage" else "key"
    memory = following(path, "n = 7", {"source.key": key, "snapshot.order": order})
    if read == "commit":
        memory.run()
        write(path, rows)
    elif read == "backfill":
        memory.run()
        lance.dataset(path).add_columns(rows.select(["vector"]))
    before = lance.bytes_read_counter()
    memory.run()
    spent = lance.bytes_read_counter() - before
    assert sum("vector" in (event["after"] or ()) for event in memory.published.events()) == count // 100
    # The narrow columns and the files' metadata take less than another 30 vectors.
    assert 30 * 4 * width <= spent < 60 * 4 * width


@pytest.mark.parametrize(
    "sql",
    [
        "CAST(tag AS int) > 1",
        "to_timestamp(tag) IS NULL",
        "regexp_like('a', concat(tag, '('))",
        "json_exists(tag, '$.a')",
        "abs(n) > 1",
    ],
)
def test_a_failing_filter_quotes_no_value_anywhere(tmp_path, capfd, sql):
    write(tmp_path / "t.lance", {"id": [1], "n": [-(2**63)], "tag": ["ada'@example.org\n"]})
    with pytest.raises(Halt, match="fails on a row of t") as halt:
        following(tmp_path / "t.lance", sql).run()
    assert (halt.value.__cause__, halt.value.__context__) == (None, None)
    said = str(halt.value) + "".join(capfd.readouterr())
    assert "example.org" not in said and str(2**63) not in said


def test_the_advice_for_a_failing_cast_works(tmp_path):
    write(tmp_path / "t.lance", {"id": [1, 2], "tag": ["a", "7"]})
    assert summary(changes(tmp_path / "t.lance", settings=where("TRY_CAST(tag AS int) > 1")).lines) == "c2"


@pytest.mark.parametrize(
    "sql",
    [
        "json_get_string(meta, 'tenant') = 'a'",
        "JSON_GET_INT((`meta`), 'n') > 1 OR json_get_bool(meta, 'ok')",
        "json_get_float(json_get(meta, 'in'), 'x') = 0.5",
        "json_extract(meta, '$.in.x') IS NULL",
        "json_exists(meta, '$.ok') AND json_array_contains(meta, '$.tags', 'x')",
        "json_array_length(meta, '$.tags') = 2",
        "json_get_string(s.doc, 'tenant') = 'b' AND s.text = 'no json'",
        "json_get_string(docs[1], 'tenant') = 'a'",
    ],
)
def test_json_functions_match_the_rows_that_lance_finds(tmp_path, sql):
    texts = [
        '{"tenant": "a", "n": 1, "ok": true, "tags": ["x", "y"]}',
        '{"tenant": "b", "n": 2, "in": {"x": 0.5}, "tags": []}',
        None,
    ]
    meta = pa.array(texts, pa.json_())
    inner = pa.StructArray.from_arrays([meta, pa.array(["no json"] * 3)], ["doc", "text"])
    docs = pa.ListArray.from_arrays([0, 1, 2, 3], meta)
    table = write(tmp_path / "t.lance", {"id": [1, 2, 3], "meta": meta, "s": inner, "docs": docs})
    expected = table.to_table(["id"], filter=sql)["id"].to_pylist()
    events = changes(tmp_path / "t.lance", settings=where(sql)).lines
    assert 0 < len(expected) < 3 and [event["after"]["id"] for event in events] == expected


def test_a_json_column_is_text_to_the_rest_of_a_filter_and_null_before_it_is_added(tmp_path):
    table = write(tmp_path / "t.lance", {"id": [1, 2]})
    table.merge(pa.table({"id": [1, 2], "meta": pa.array(['{"a":"x"}', '{"a":"y"}'], pa.json_())}), "id")
    sql = "json_get_string(meta, 'a') IS NULL OR meta LIKE '%x%'"
    assert summary(changes(tmp_path / "t.lance", settings=where(sql)).lines) == "c1 c2 u1 d2"
