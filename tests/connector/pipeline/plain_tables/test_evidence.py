"""A table that hides something publishes a column only on evidence that it is a public one."""

import logging
import traceback
from decimal import Decimal

import lance
import pyarrow as pa
import pytest

from omnifeed.connector.catalog import patterns
from omnifeed.connector.scan.redact import redact
from omnifeed.connector.state.checkpoint import Redaction
from omnifeed.store import Halt
from tests.support.cli import Connector, omnifeed
from tests.support.hidden import (
    ADDRESS,
    PERSON,
    clean_up,
    compact,
    every_rule,
    following,
    halt_of,
    rename,
    review_in,
    row,
)
from tests.support.kafka import read_topic
from tests.support.memory import InMemory
from tests.support.subscriber import KEYED, Replica
from tests.support.tables import changes, restore, write


@pytest.fixture
def path(tmp_path):
    write(tmp_path / "t.lance", PERSON)
    return tmp_path / "t.lance"


def trade(path):
    rename(path, ("email", "x"), ("name", "email"), ("x", "name"))


HARMLESS = {
    "a compaction": compact,
    "a new column": lambda path: lance.dataset(path).add_columns({"city": "'Oslo'"}),
    "an empty column": lambda path: lance.dataset(path).add_columns(pa.field("city", pa.string())),
    "a cast": lambda path: lance.dataset(path).alter_columns(
        {"path": "name", "data_type": pa.large_string()}
    ),
    "a hidden cast": lambda path: lance.dataset(path).alter_columns(
        {"path": "email", "data_type": pa.large_string()}
    ),
    "a rename": lambda path: rename(path, ("email", "contact")),
    "an overwrite": lambda path: write(path, PERSON, "overwrite"),
    "a restore": lambda path: (lance.dataset(path).drop_columns(["name"]), restore(path, 1)),
}


@every_rule
@pytest.mark.parametrize("cleaned", [False, True], ids=["", "in a gap"])
@pytest.mark.parametrize("step", HARMLESS)
def test_a_harmless_step_neither_halts_nor_hides_another_column(path, rules, step, cleaned):
    connector = following(path, rules)
    HARMLESS[step](path)
    if cleaned:
        clean_up(path)
    connector.run()
    assert row(connector)["name"] == "Ada"
    assert step != "a new column" or "select.properties" in rules or row(connector)["city"] == "Oslo"


@every_rule
def test_the_history_before_harmless_steps_is_published(path, rules):
    rename(path, ("email", "mail"), ("name", "called"))
    compact(path)
    lance.dataset(path).alter_columns({"path": "mail", "data_type": pa.large_string()})
    rename(path, ("mail", "email"), ("called", "name"))
    compact(path)
    settings = {"source.key": ["id"], **rules}
    assert ADDRESS not in changes(path, settings=settings).stdout
    (exported,) = omnifeed("export", path, "--at", 3, settings=settings).lines
    assert exported["data"]["called"] == "Ada" and ADDRESS not in str(exported)


def test_a_struct_that_becomes_json_halts_until_the_whole_column_has_a_rule(tmp_path):
    write(path := tmp_path / "t.lance", {"id": [1], "metadata": [{"email": ADDRESS, "tenant": "a"}]})
    connector = following(path, {"select.mask": ["t.metadata.email"]})
    write(path, {"id": [1], "metadata": pa.array([f'{{"email":"{ADDRESS}"}}'], pa.json_())}, "overwrite")
    assert "as in t.metadata." in halt_of(connector)
    connector.run({"select.mask": ["t.metadata"]})
    assert row(connector) == {"id": 1, "metadata": "****"}


@every_rule
def test_a_column_that_is_replaced_in_a_gap_stays_hidden_under_its_new_name(path, rules):
    connector = following(path, rules)
    rename(path, ("email", "email_old"))
    lance.dataset(path).add_columns({"email": "lower(email_old)"})
    clean_up(path)
    connector.run()
    assert row(connector)["name"] == "Ada"


@pytest.mark.parametrize("on_gap", ["diff", "resnapshot"])
def test_columns_that_trade_names_in_a_gap_are_known_by_their_files(path, on_gap):
    connector = following(path)
    trade(path)
    clean_up(path)
    connector.run({"on_gap": on_gap})
    assert row(connector)["name"] == "****"


@every_rule
def test_without_those_files_it_halts_and_the_advice_works(path, rules):
    connector = following(path, rules)
    trade(path)
    compact(path)
    clean_up(path)
    review = review_in(halt_of(connector))
    write(path, {"id": [2], "name": [ADDRESS], "email": ["Bo"]})  # The head moves on before the restart.
    connector.run(
        {"select.mask": ["t.name"], "select.exclude_properties": [], "select.properties": []} | review
    )
    assert row(connector) == {"id": 1, "name": "****", "email": "Ada"}


def test_a_review_does_not_cover_later_versions(path):
    connector = following(path)
    write(path, PERSON | {"city": ["Oslo"]}, "overwrite")
    write(path, PERSON | {"id": [2], "city": ["Rome"]})
    review = review_in(halt_of(connector))
    connector.run(review)
    assert row(connector)["city"] == "Oslo"
    write(path, PERSON | {"backup": [ADDRESS]}, "overwrite")
    assert "backup" in halt_of(connector, review)


def test_a_rule_for_a_column_of_an_older_version_is_taken_once_that_is_reviewed(path):
    write(path, {"id": [1], "contact": [ADDRESS], "name": ["Ada"]}, "overwrite")
    halted = changes(path, settings={"select.mask": ["t.contact"]}, status=3)
    assert not halted.lines and "has email, name" in halted.messages
    printed = changes(path, settings={"select.mask": ["t.contact", "t.email"]} | review_in(halted.messages))
    assert printed.lines[0]["after"] == {"id": 1, "email": "****", "name": "Ada"}


def test_an_unlisted_column_that_takes_a_listed_name_halts(path):
    connector = following(path, {"select.properties": ["t.name"]})
    lance.dataset(path).drop_columns(["name"])
    connector.run()
    rename(path, ("email", "name"))
    assert "whose values have been hidden so far" in halt_of(connector)


def test_a_hidden_column_that_becomes_the_key_halts(path):
    connector = following(path)
    lance.dataset(path).alter_columns({"path": "id", "name": "number"}, {"path": "email", "name": "id"})
    assert "would publish id" in halt_of(connector)


def test_a_restore_of_a_hidden_column_is_known_by_its_file_even_under_an_equal_schema(tmp_path):
    write(path := tmp_path / "t.lance", {"id": [1], "email": [ADDRESS]})
    connector = following(path)
    rename(path, ("email", "c"))
    lance.dataset(path).drop_columns(["c"])
    compact(path)
    lance.dataset(path).add_columns({"c": "'public'"})
    connector.run()
    assert row(connector)["c"] == "public"
    restore(path, 2)
    connector.run()
    assert row(connector)["c"] == "****"


@pytest.mark.parametrize(
    ("rules", "expected"),
    [
        ({"select.mask": ["*.*.email"]}, [["editor", {"email": "****", "since": 3}]]),
        ({"select.exclude_properties": ["t.roles.email"]}, [["editor", {"since": 3}]]),
        ({"select.properties": ["t.roles.since"]}, [["editor", {"since": 3}]]),
    ],
    ids=str,
)
def test_paths_enter_maps(tmp_path, rules, expected):
    person = pa.struct({"email": pa.string(), "since": pa.int8()})
    roles = pa.array([None, [("editor", {"email": ADDRESS, "since": 3})], []], pa.map_(pa.string(), person))
    write(path := tmp_path / "t.lance", {"id": [0, 1, 2], "roles": roles}, data_storage_version="2.2")
    replica = Replica(
        path, KEYED | {"select": {key.removeprefix("select."): value for key, value in rules.items()}}
    )
    replica.pull()
    assert [replica.types["t"][id,]["roles"] for id in range(3)] == [None, list(map(tuple, expected)), []]
    assert ADDRESS not in changes(path, settings=rules).stdout


SCALARS = [
    *(
        (type, 1)
        for type in (pa.int8(), pa.uint64(), pa.date32(), pa.time32("s"), pa.time64("ns"), pa.duration("ns"))
    ),
    *((type, 1) for type in (pa.timestamp("ns", "UTC"), pa.float16(), pa.float32(), pa.float64())),
    *((make(9, 2), Decimal("1.25")) for make in (pa.decimal32, pa.decimal64, pa.decimal128, pa.decimal256)),
    (pa.decimal128(38, 38), Decimal("0.5")),
    (pa.decimal128(5, -2), Decimal(100)),
    *((type, "a") for type in (pa.string(), pa.large_string())),
    *((type, b"a") for type in (pa.binary(), pa.large_binary(), pa.binary(1))),
    (pa.bool_(), True),
    (pa.null(), None),
]


@pytest.mark.parametrize("how", [Redaction.HASH, Redaction.MASK])
@pytest.mark.parametrize(("type", "value"), SCALARS, ids=[str(type) for type, _ in SCALARS])
def test_every_type_can_be_hashed_and_masked_at_any_depth(type, value, how):
    entries = pa.map_(pa.string(), type)
    rows = pa.table(
        {
            "plain": pa.array([value, None, value], type),
            "list": pa.array([[value], None, [None, value]], pa.list_(type)),
            "vector": pa.array([[value], None, [value]], pa.list_(type, 1)),
            "map": pa.array([[("k", value)], None, [("k", value), ("l", None)]], entries),
            "deep": pa.array(
                [[{"m": [("k", value)]}], None, [None, {"m": None}]], pa.list_(pa.struct({"m": entries}))
            ),
        }
    )
    hidden = redact(rows.slice(1), {(name,): how for name in rows.column_names}, b"key")
    hidden.validate(full=True)
    assert hidden.schema == rows.schema and not any(column[0].is_valid for column in hidden.columns)
    if how is Redaction.HASH:
        keys, items = hidden["map"][1].values.flatten()
        assert items[0] == hidden["plain"][1] and "k" not in keys.to_pylist()


def test_no_value_of_a_table_that_hides_something_reaches_an_error(tmp_path, monkeypatch, caplog):
    write(path := tmp_path / "t.lance", {"id": ["ada", "ada"], "email": [ADDRESS] * 2})
    settings = {"select.mask": ["t.email"]}
    assert "ada" in changes(path, status=3).messages
    assert "ada" not in changes(path, settings=settings, status=3).messages

    def fail(*_):
        raise pa.ArrowInvalid(f"Cannot cast {ADDRESS}")

    monkeypatch.setattr("omnifeed.connector.scan.scanner.redact", fail)
    lance.dataset(path).delete("_rowid = 1")
    caplog.set_level(logging.DEBUG, "omnifeed")
    with pytest.raises(Halt, match="failed with ArrowInvalid") as halt:
        InMemory(path, {"source.key": ["id"], **settings}).run()
    assert ADDRESS not in "".join(traceback.format_exception(halt.value)) + caplog.text


@pytest.mark.parametrize(("select", "is_shown"), [({}, True), ({"select.mask": ["t.email"]}, False)])
def test_no_value_of_it_reaches_status_or_the_control_topic(tmp_path, kafka, name, select, is_shown):
    write(path := tmp_path / "t.lance", {"id": ["ada-key", "ada-key"], "email": [ADDRESS] * 2})
    connector = Connector(path, kafka.brokers, name, {"source.key": ["id"], **select})
    connector.once(status=3)
    control = str(read_topic(kafka.brokers, f"{name}.control"))
    for text in (
        control,
        connector("status", status=None).stdout,
        connector("status", "--json", status=None).stdout,
    ):
        assert "more than one row" in text and ADDRESS not in text
        assert ("ada-key" in text) == is_shown


def test_an_allow_list_costs_in_proportion_to_its_columns(tmp_path, monkeypatch):
    def comparisons(count):
        names, calls = [f"c{n}" for n in range(count)], []
        write(
            path := tmp_path / f"{count}/t.lance", {"id": [1], "secret": [1]} | {name: [1] for name in names}
        )
        is_glob = patterns.is_glob
        with monkeypatch.context() as patch:
            patch.setattr(patterns, "is_glob", lambda pattern: calls.append(0) or is_glob(pattern))
            InMemory(path, {"source.key": ["id"], "select.properties": [f"t.{name}" for name in names]}).run()
        return len(calls)

    assert 0 < comparisons(200) <= 10 * comparisons(20)


def test_a_review_does_not_cover_another_schema_in_the_same_gap(path):
    connector = following(path)
    write(path, PERSON | {"city": ["Oslo"]}, "overwrite")
    review = review_in(halt_of(connector))
    write(path, {"id": [1], "contact": [ADDRESS], "name": ["Ada"]}, "overwrite")
    clean_up(path)
    assert "contact" in halt_of(connector, review)


def test_a_new_column_in_a_gap_is_published_although_the_first_fragment_has_gone(path):
    write(path, PERSON | {"id": [2]})
    connector = following(path)
    lance.dataset(path).update({"name": "'Bo'"}, "id = 1")
    lance.dataset(path).add_columns({"city": "'Oslo'"})
    clean_up(path)
    connector.run()
    assert row(connector)["city"] == "Oslo"
