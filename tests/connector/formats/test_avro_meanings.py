"""Changes of type that a Schema Registry accepts, and after which Avro's readers would misread older records."""

from decimal import Decimal

import lance
import pyarrow as pa
import pytest

from omnifeed.connector.formats.avro import schemas
from omnifeed.connector.formats.avro.meanings import find_conflict
from omnifeed.connector.formats.connect_schemas import DEFAULT_MAPPING
from omnifeed.store.errors import Halt, Reason
from tests.support.cli import Connector
from tests.support.kafka import read_topic
from tests.support.memory import InMemory
from tests.support.registry import StandInRegistry, reader
from tests.support.tables import write

CENTS, FINER = pa.decimal128(6, 2), pa.decimal128(8, 4)
MISREAD = [
    (CENTS, FINER),
    (pa.uint64(), CENTS),
    (pa.binary(), CENTS),
    (CENTS, pa.string()),
    (pa.decimal128(5, -2), pa.decimal128(5, -1)),
    (pa.timestamp("ms"), pa.timestamp("us")),
    (pa.timestamp("ns", "UTC"), pa.timestamp("s", "UTC")),
    (pa.time32("ms"), pa.time64("us")),
    (pa.date32(), pa.timestamp("ms")),
    (pa.int64(), pa.timestamp("us")),
    (pa.date32(), pa.float64()),
    (pa.duration("s"), pa.duration("ms")),
]
HARMLESS = [
    (CENTS, pa.decimal256(50, 2)),
    (pa.timestamp("s"), pa.timestamp("ms", "UTC")),  # Both are written as milliseconds.
    (pa.int32(), pa.int64()),
    (pa.string(), pa.binary()),
    (pa.list_(pa.float32(), 4), pa.list_(pa.float64())),
    (pa.struct({"a": CENTS}), pa.struct({"a": FINER})),  # JSON text.
    (pa.struct({"a": pa.duration("s")}), pa.struct({"a": pa.duration("s"), "b": pa.duration("ms")})),
    (pa.timestamp("ms"), pa.string()),  # The registry judges this one.
]


def schema(**types):
    fields = schemas.value_fields(pa.schema(types), DEFAULT_MAPPING)
    return schemas.envelope_schema("t", fields, fields)


@pytest.mark.parametrize("nest", [lambda type: type, pa.list_, lambda type: pa.large_list(pa.list_(type))])
def test_a_new_meaning_is_found_at_any_depth_and_no_other_change_is(nest):
    def is_found(old, new):
        return find_conflict(schema(x=nest(new)), [schema(x=nest(old))]) is not None

    assert [pair for pair in MISREAD + HARMLESS if is_found(*pair)] == MISREAD


@pytest.mark.parametrize(
    "nest", [lambda type: pa.struct({"a": type}), lambda type: pa.map_(pa.string(), type)]
)
def test_the_unit_of_a_duration_counts_inside_json_too(nest):
    conflict = find_conflict(schema(x=nest(pa.duration("ms"))), [schema(x=nest(pa.duration("s")))])
    assert (conflict.was, conflict.now) == ("a duration in s", "a duration in ms")


def test_a_column_that_comes_back_is_compared_with_its_earlier_life():
    assert find_conflict(schema(x=FINER), [schema(x=CENTS), schema(y=FINER)]).column == "x"


def test_a_subject_that_has_both_meanings_already_can_take_more_columns():
    assert find_conflict(schema(x=FINER, y=CENTS), [schema(x=CENTS), schema(x=FINER)]) is None


@pytest.fixture
def registry():
    with StandInRegistry() as registry:
        yield registry


@pytest.fixture
def path(tmp_path):
    write(path := tmp_path / "t.lance", {"id": [1], "price": pa.array([Decimal("12.34")], CENTS)})
    return path


def rescale(path):
    lance.dataset(path).alter_columns({"path": "price", "data_type": FINER})
    write(path, {"id": [2], "price": pa.array([Decimal("5.6789")], FINER)})


def avro(registry, format="debezium-avro"):
    return {"source.key": ["id"], "format": format, "schema_registry.url": registry.url}


def test_a_rescaled_decimal_halts_until_the_column_is_left_out(path, registry):
    (connector := InMemory(path, avro(registry) | {"on_bad_row": "dead_letter"})).run()
    rescale(path)
    with pytest.raises(Halt, match=r"price was a decimal of scale 2 .* now a decimal of scale 4") as halt:
        connector.run()
    assert halt.value.reason is Reason.SCHEMA_CHANGE
    assert len(connector.topics["crm.table.t"]) == len(registry.versions("crm.table.t-value")) == 1
    connector.run({"select.exclude_properties": ["t.price"]})
    with reader(registry.url) as read:
        assert read(connector.topics["crm.table.t"][-1].value)["after"] == {"id": 2}


def test_check_foresees_it_and_a_rename_with_a_reset_goes_on(path, registry, kafka, name):
    connector = Connector(path, kafka.brokers, name, avro(registry, "upsert-avro"))
    connector.once()
    rescale(path)
    for command in ("check", "run --once"):
        assert "rename the column" in connector(*command.split(), status=3).messages
    lance.dataset(path).alter_columns({"path": "price", "name": "cost"})
    connector("reset", "--to", "snapshot", "--yes")
    connector.once()
    with reader(registry.url) as read:
        rows = {record.key: read(record.value) for record in read_topic(kafka.brokers, f"{name}.table.t")}
    assert {row["id"]: row["cost"] for row in rows.values()} == {1: Decimal("12.34"), 2: Decimal("5.6789")}


def test_check_asks_about_every_version(path, registry, kafka, name):
    connector = Connector(path, kafka.brokers, name, avro(registry))
    connector.once()
    lance.dataset(path).add_columns({"n": "id * 2"})
    connector("check")
    registry.refusing = True
    assert "incompatible with an earlier version" in connector("check", status=3).messages
