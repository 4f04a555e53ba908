"""Every Arrow type that Lance stores, in every format."""

import base64
import json
import random
import uuid
from dataclasses import dataclass
from decimal import Decimal

import lance
import numpy as np
import pyarrow as pa
import pytest

from omnifeed.connector.formats.json_encoder import JsonEncoder, encode_base64, twos_complement
from tests.support.cli import Connector, omnifeed
from tests.support.graphs import CHECKOUT, exactly
from tests.support.tables import changes, merge, summary, write

FORMATS = ["debezium", "upsert", "omnigraph", "debezium-schema"]
NAN, INF = float("nan"), float("inf")
NOON = 1_709_210_096  # 2024-02-29T12:34:56Z
OLD_BLOB = {"lance-encoding:blob": "true"}
BFLOAT16 = pa.field(
    "item", pa.binary(2), metadata={"ARROW:extension:name": "lance.bfloat16", "ARROW:extension:metadata": ""}
)


@dataclass
class Case:
    """Two different values, and the JSON of the first: in most formats, and in those that differ."""

    values: pa.Array
    json: str
    connect: str | None = None
    engine: str | None = None
    metadata: dict | None = None

    def spelled(self, format):
        return {"debezium-schema": self.connect, "omnigraph": self.engine}.get(format) or self.json


def case(type, one, other, *spellings, **more):
    return Case(pa.array([one, other], type), *spellings, **more)


def in_struct(values, field=None):
    return pa.StructArray.from_arrays([values], fields=[field or pa.field("a", values.type)])


def in_list(values):
    return pa.ListArray.from_arrays([0, 1, 2], values)


JSONS, BLOBS = pa.array(['{"b": 1, "a": [true]}', "2"], pa.json_()), lance.blob_array([b"hi", b"ho"])
CASES = {
    "bool": case(pa.bool_(), True, False, "true"),
    "int8": case(pa.int8(), -128, 0, "-128"),
    "int16": case(pa.int16(), -32768, 0, "-32768"),
    "int32": case(pa.int32(), 7, 0, "7"),
    "int64": case(pa.int64(), -(2**63), 0, "-9223372036854775808"),
    "uint8": case(pa.uint8(), 255, 0, "255"),
    "uint16": case(pa.uint16(), 65535, 0, "65535"),
    "uint32": case(pa.uint32(), 2**32 - 1, 0, "4294967295"),
    "uint64": case(pa.uint64(), 2**64 - 1, 0, "18446744073709551615", '"AP//////////"'),
    "float16": Case(pa.array(np.array([0.1, 1], np.float16)), "0.099975586"),
    "bfloat16": case(pa.binary(2), b"\xc0\x3f", b"\0\0", "1.5", metadata=BFLOAT16.metadata),
    "float32": case(pa.float32(), 0.99, 1, "0.99"),
    "float64": case(pa.float64(), -0.0, 0.0, "-0.0"),
    "nan": case(pa.float64(), NAN, INF, "null"),
    "decimal128": case(pa.decimal128(9, 2), Decimal("-12.50"), 0, '"-12.50"', '"+x4="'),
    "decimal256": case(pa.decimal256(60, 10), Decimal("1e-10"), 0, '"0.0000000001"', '"AQ=="'),
    "decimal of hundreds": case(pa.decimal128(5, -2), Decimal("15e2"), Decimal("1e2"), '"1500"', '"Dw=="'),
    "string": case(pa.string(), 'é"\\\n\0', "", r'"é\"\\\n\u0000"'),
    "large_string": case(pa.large_string(), "text", "", '"text"'),
    "string_view": case(pa.string_view(), "text", "", '"text"'),
    "binary": case(pa.binary(), b"hi", b"", '"aGk="'),
    "large_binary": case(pa.large_binary(), b"", b"\0", '""'),
    "binary_view": case(pa.binary_view(), b"\xff", b"", '"/w=="'),
    "fixed_size_binary": case(pa.binary(3), b"abc", b"abd", '"YWJj"'),
    "uuid": case(pa.uuid(), uuid.UUID(int=5).bytes, bytes(16), '"AAAAAAAAAAAAAAAAAAAABQ=="'),
    "date32": case(pa.date32(), 19782, 0, '"2024-02-29"', "19782"),
    "far date": case(pa.date32(), 3_000_000, -800_000, '"+10183-09-21"', "3000000"),
    "date64": case(
        pa.date64(),
        19782 * 86_400_000,
        0,
        '"2024-02-29T00:00:00.000Z"',
        "1709164800000",
        '"2024-02-29T00:00:00"',
    ),
    "timestamp s": case(
        pa.timestamp("s"), NOON, 0, '"2024-02-29T12:34:56.000"', "1709210096000", '"2024-02-29T12:34:56"'
    ),
    "timestamp ms": case(
        pa.timestamp("ms", "UTC"),
        *(NOON * 10**3 + 789, 0, '"2024-02-29T12:34:56.789Z"', "1709210096789", '"2024-02-29T12:34:56.789"'),
    ),
    "timestamp us": case(
        pa.timestamp("us", "Asia/Tokyo"),
        *(NOON * 10**6 + 1, 0, '"2024-02-29T12:34:56.000001Z"', "1709210096000001"),
        '"2024-02-29T12:34:56.000001"',
    ),
    "timestamp ns": case(
        pa.timestamp("ns", "+05:30"),
        *(-1, 0, '"1969-12-31T23:59:59.999999999Z"', "-1", '"1969-12-31T23:59:59.999999999"'),
    ),
    "time s": case(pa.time32("s"), 45296, 0, '"12:34:56"', "45296000"),
    "time ms": case(pa.time32("ms"), 45296789, 0, '"12:34:56.789"', "45296789"),
    "time us": case(pa.time64("us"), 1, 0, '"00:00:00.000001"', "1"),
    "time ns": case(pa.time64("ns"), 1, 0, '"00:00:00.000000001"', "1"),
    "duration s": case(pa.duration("s"), 90, 0, "90"),
    "duration ns": case(pa.duration("ns"), -90, 0, "-90"),
    "dictionary": Case(pa.array(["red", "blue"]).dictionary_encode(), '"red"'),
    "dictionaries": case(pa.list_(pa.dictionary(pa.int8(), pa.string())), ["red"], ["blue"], '["red"]'),
    "json": Case(JSONS, r'"{\"a\":[true],\"b\":1}"'),
    "jsons": Case(in_list(JSONS), r'["{\"a\":[true],\"b\":1}"]'),
    "vector": case(pa.list_(pa.float32(), 2), [0.5, 0.25], [0.5, 0], "[0.5,0.25]"),
    "odd vector": case(
        pa.list_(pa.float64(), 4), [NAN, INF, -INF, 1], [NAN, INF, -INF, 2], "[null,null,null,1.0]"
    ),
    "longest floats": case(
        pa.list_(pa.float64(), 2),
        [-1.2345678901234567e-300, -0.000012345678901234568],
        [0, 0],
        "[-1.2345678901234568e-300,-0.000012345678901234568]",
    ),
    "half vector": case(pa.list_(pa.float16(), 2), [0.5, None], [0.5, 0], "[0.5,null]"),
    "bfloat16 vector": case(pa.list_(BFLOAT16, 2), [b"\xc0\x3f", b"\0\xc0"], [b"\0\0"] * 2, "[1.5,-2.0]"),
    "byte vector": case(pa.list_(pa.uint8(), 2), [1, 255], [1, 0], "[1,255]"),
    "multivector": case(pa.list_(pa.list_(pa.float32(), 2)), [[1, 2], [3, 4]], [], "[[1.0,2.0],[3.0,4.0]]"),
    "tensor": Case(
        pa.FixedShapeTensorArray.from_numpy_ndarray(np.arange(8, dtype=np.int32).reshape(2, 2, 2)),
        "[0,1,2,3]",
    ),
    "lists": case(
        pa.list_(pa.list_(pa.int8())), [[1, None], [], None], [[1, None], [], []], "[[1,null],[],null]"
    ),
    "large_list": case(pa.large_list(pa.date32()), [19782], [], '["2024-02-29"]', "[19782]"),
    "struct": case(pa.struct({"a": pa.int8()}), {"a": 1}, {"a": None}, '{"a":1}', r'"{\"a\":1}"'),
    "structs": case(
        pa.list_(pa.struct({'a."b': pa.list_(pa.date32())})),
        *([{'a."b': [0]}, None], [], r'[{"a.\"b":["1970-01-01"]},null]'),
        r'["{\"a.\\\"b\":[\"1970-01-01\"]}",null]',
    ),
    "map": case(pa.map_(pa.string(), pa.int8()), [("a", 1)], [], '{"a":1}', r'"{\"a\":1}"'),
    "map by number": case(
        pa.map_(pa.int8(), pa.bool_()),
        *([(1, True)], [(1, None)], '[{"key":1,"value":true}]', r'"[{\"key\":1,\"value\":true}]"'),
    ),
    "blob": Case(BLOBS, '"base64:aGk="'),
    "blobs": Case(in_list(BLOBS), '["base64:aGk="]'),
    "blob in a struct": Case(in_struct(BLOBS), '{"a":"base64:aGk="}', r'"{\"a\":\"base64:aGk=\"}"'),
}


def rows(cases, picks):
    """For each id, the first value of every case, the second, or null."""
    fields = [pa.field(name, case.values.type, metadata=case.metadata) for name, case in cases.items()]
    columns = [
        pa.concat_arrays([pa.nulls(1, v.type) if at is None else v[at : at + 1] for at in picks.values()])
        for v in (case.values for case in cases.values())
    ]
    return pa.table([list(picks), *columns], schema=pa.schema([("id", pa.int64()), *fields]))


def strict(line):
    return json.loads(line, parse_constant=pytest.fail)


def after_image(record, format):
    record = record["payload"] if format == "debezium-schema" else record
    return record if format == "upsert" else record["after"].get("properties", record["after"])


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    path = tmp_path_factory.mktemp("types") / "t.lance"
    write(path, rows(CASES, {1: 0, 2: None, 3: 1, 4: 0}))
    lance.dataset(path).delete("id = 4")
    return path


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("start", ["beginning", "snapshot"])  # By address, and by a scan.
def test_each_type_has_its_spelling(table, format, start):
    printed = changes(table, "--format", format, "--start", start).stdout.split("\n")
    first, nulls = (after_image(strict(line), format) for line in printed[:2])
    assert exactly(first) == exactly({"id": 1} | {n: json.loads(c.spelled(format)) for n, c in CASES.items()})
    assert nulls == {"id": 2} | dict.fromkeys(CASES)


def test_the_manual_gives_those_spellings():
    section = (CHECKOUT / "docs/records.md").read_text().split("\n## Types\n")[1].split("\n#")[0]
    lines = [line for line in section.split("\n") if line.startswith("| ")][1:]
    known = [
        [case.spelled(f) for f in ("debezium", "omnigraph", "debezium-schema")] for case in CASES.values()
    ]
    assert len(lines) > 20
    for line in lines:
        _, *cells = (cell.strip(" `") for cell in line.strip("|").split("|"))
        assert [cells[0] if cell == "same" else cell for cell in cells] in known


def test_equal_values_are_no_update_and_a_change_in_any_one_column_is(tmp_path):
    path, count = tmp_path / "t.lance", len(CASES)
    same = rows(CASES, dict.fromkeys(range(count), 0) | {count: None, count + 1: 1})
    write(path, same)
    write(path, same, "overwrite")
    columns = [
        pa.concat_arrays([*column[:at].chunks, *column[-1:].chunks, *column[at + 1 :].chunks])
        for at, column in enumerate(same.columns[1:])
    ]
    write(path, pa.table([same["id"], *columns], schema=same.schema), "overwrite")
    events = changes(path, "--start", "after:1").lines
    assert [(e["source"]["commit_id"], e["op"], e["after"]["id"]) for e in events] == [
        ("3", "u", id) for id in range(count)
    ]


@pytest.mark.parametrize("format", FORMATS)
def test_verify_reads_every_type_back(table, format, kafka, name):
    settings = {"source.key": ["id"], "format": format, "start": "beginning", "kafka.partitions": 1}
    connector = Connector(table, kafka.brokers, name, settings)
    connector.once()
    assert [finding["rows"] for finding in connector("verify", "--json").lines[0]["topics"]] == [3]


@pytest.mark.parametrize("version", ["2.0", "2.1"])
def test_older_file_formats_and_their_blobs(tmp_path, version):
    cases = {
        name: CASES[name] for name in ("string", "vector", "timestamp us", "dictionary", "json", "struct")
    }
    blobs = pa.array([b"hi", b"ho"], pa.large_binary())
    cases["blob"] = Case(blobs, '"base64:aGk="', metadata=OLD_BLOB)
    cases["inner"] = Case(
        in_struct(blobs, pa.field("a", blobs.type, metadata=OLD_BLOB)), '{"a":"base64:aGk="}'
    )
    path = tmp_path / "t.lance"
    write(path, rows(cases, {1: 0, 2: 1}), data_storage_version=version)
    write(path, rows(cases, {2: 0, 1: 0}), "overwrite", data_storage_version=version)
    events = changes(path).lines
    assert summary(events) == "c1 c2 u2"
    assert events[-1]["after"] == {"id": 2} | {name: json.loads(case.json) for name, case in cases.items()}


def test_a_column_of_the_null_type(tmp_path):
    write(tmp_path / "t.lance", {"id": [1], "void": pa.nulls(1), "voids": [[None]]})
    merge(tmp_path / "t.lance", {"id": [1], "void": pa.nulls(1), "voids": [[None]]})
    for format in FORMATS:
        (record,) = changes(tmp_path / "t.lance", "--format", format).lines
        assert after_image(record, format) == {"id": 1, "void": None, "voids": [None]}


def test_an_external_blob_is_named_and_inside_a_struct_it_stops_the_run(tmp_path):
    outside, path = tmp_path / "outside.bin", tmp_path / "t.lance"
    outside.write_bytes(b"secret")
    blobs = lance.blob_array([outside.as_uri()])
    write(path, {"id": [1], "top": blobs, "inner": in_struct(blobs)}, allow_external_blob_outside_bases=True)
    outside.unlink()
    assert "external blob inside inner" in changes(path, status=3).messages
    (event,) = changes(path, settings={"select.exclude_properties": ["t.inner"]}).lines
    assert event["after"] == {"id": 1, "top": outside.as_uri()}


@pytest.mark.parametrize("format", FORMATS)
def test_awkward_column_names(tmp_path, format):
    names = [
        "with space",
        "back`tick",
        'say "hi"',
        "it's",
        "back\\slash",
        "Größe",
        "select",
        "ID",
        "c0",
        "0",
        "src",
        "offset",
    ]
    key, path = "the, key", tmp_path / "t.lance"
    before = {key: [1, 2], "nested": [{"a.b": 1}] * 2} | {name: [name] * 2 for name in names}
    write(path, before)
    write(path, before | {name: [name, "new"] for name in names}, "overwrite")
    *_, last = changes(path, "--format", format, key=[key]).lines
    nested = '{"a.b":1}' if format == "debezium-schema" else {"a.b": 1}
    assert after_image(last, format) == {key: 2, "nested": nested} | dict.fromkeys(names, "new")
    assert omnifeed("get", path, "t", "1", settings={"source.key": [key]}).lines[0]["it's"] == "it's"


def spelled(values):
    return [json.loads(text) for text in JsonEncoder().text(values).to_pylist()]


def test_base64_decimals_and_far_years_agree_with_python():
    chance = random.Random(1)
    blobs = [chance.choice([None, chance.randbytes(chance.randrange(8))]) for _ in range(300)]
    for part in (slice(0, None), slice(7, 99), slice(0, 0)):
        expected = [None if blob is None else base64.b64encode(blob).decode() for blob in blobs[part]]
        assert encode_base64(pa.array(blobs, pa.binary())[part]).to_pylist() == expected
    for scale in (0, 1, 7, 20):
        wholes = [0, *(chance.randint(-(10**n), 10**n) for n in range(19))]
        numbers = [Decimal(whole).scaleb(-scale) for whole in wholes]
        values = pa.array([None, None, *numbers], pa.decimal128(20, scale))[1:]
        assert spelled(values) == [None, *(format(number, "f") for number in numbers)]
    for unit, type, bits in (
        ("D", pa.date32(), 31),
        ("ms", pa.timestamp("ms"), 63),
        ("us", pa.timestamp("us"), 63),
    ):
        counts = [chance.randint(1 - 2**n, 2**n - 1) for n in range(1, bits + 1)]
        for count, text in zip(counts, spelled(pa.array(counts, type)), strict=True):
            assert np.datetime64(text, unit).astype(np.int64) == count


@pytest.mark.parametrize("type", [pa.uint64(), pa.decimal128(38, 0), pa.decimal256(76, 0)])
def test_twos_complement_is_the_shortest(type):
    edges = [sign * 2**bits + step for bits in (0, 7, 8, 15, 63) for sign in (1, -1) for step in (-1, 0, 1)]
    numbers = [n for n in edges if n >= 0 or type != pa.uint64()]
    expected = [n.to_bytes((n + (n < 0)).bit_length() // 8 + 1, signed=True) for n in numbers]
    assert twos_complement(pa.array([None, *numbers], type)[1:]).to_pylist() == expected
