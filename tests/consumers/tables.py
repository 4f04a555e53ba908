"""A plain Lance table with a column of every Arrow type that Lance stores, and what consumers should read."""

from dataclasses import dataclass
from decimal import Decimal
from typing import Any

import lance
import numpy as np
import pyarrow as pa


@dataclass(frozen=True)
class Case:
    """`connect` is the Connect type or logical name, with the values as Connect's Java objects print."""

    values: pa.Array
    connect: str
    in_connect: list[Any]
    flink: str
    in_flink: list[Any]


def _same(type, values, connect, flink):
    return Case(pa.array(values, type), connect, values, flink, values)


def _integer(type, connect, flink):
    limits = np.iinfo(type.to_pandas_dtype())
    return _same(type, [int(limits.min), int(limits.max)], connect, flink)


def _decimal(type, texts, flink):
    numbers = [Decimal(text) for text in texts]
    return Case(pa.array(numbers, type), "Decimal", numbers, flink, texts if flink == "STRING" else numbers)


def _counted(type, counts, connect, flink, in_flink):
    in_connect = [count * 1000 for count in counts] if getattr(type, "unit", "") == "s" else counts
    return Case(pa.array(counts, type), connect, in_connect, flink, in_flink)


_POINT = pa.struct([("x", pa.uint64()), ("a `b`, <c>", pa.list_(pa.string()))])
_POINTS = [{"x": 2**64 - 1, "a `b`, <c>": ['q"\n']}, {"x": None, "a `b`, <c>": []}]
_POINTS_JSON = ['{"x":18446744073709551615,"a `b`, <c>":["q\\"\\n"]}', '{"x":null,"a `b`, <c>":[]}']
_POINT_ROW = "ROW<`x` DECIMAL(20, 0), `a ``b``, <c>` ARRAY<STRING>>"
_EVE, _EPOCH = "1969-12-31T23:59:59", "1970-01-01T00:00:00"

CASES = {
    "null": Case(pa.nulls(2), "string", [None, None], "STRING", [None, None]),
    "bool": _same(pa.bool_(), [True, False], "boolean", "BOOLEAN"),
    "int8": _integer(pa.int8(), "int8", "TINYINT"),
    "int16": _integer(pa.int16(), "int16", "SMALLINT"),
    "int32": _integer(pa.int32(), "int32", "INT"),
    "int64": _integer(pa.int64(), "int64", "BIGINT"),
    "uint8": _integer(pa.uint8(), "int16", "SMALLINT"),
    "uint16": _integer(pa.uint16(), "int32", "INT"),
    "uint32": _integer(pa.uint32(), "int64", "BIGINT"),
    "uint64": _integer(pa.uint64(), "Decimal", "DECIMAL(20, 0)"),
    "uint64 sign": _same(pa.uint64(), [2**63 - 1, 2**63], "Decimal", "DECIMAL(20, 0)"),
    "float16": Case(pa.array(np.array([0.5, 65504], "f2")), "float32", [0.5, 65504], "FLOAT", [0.5, 65504]),
    "float32": _same(pa.float32(), [0.99, -3.4028235e38], "float32", "FLOAT"),
    "float64": _same(pa.float64(), [5e-324, 1.7976931348623157e308], "float64", "DOUBLE"),
    "not finite": Case(pa.array([np.nan, -np.inf]), "float64", [None, None], "DOUBLE", [None, None]),
    "decimal": _decimal(pa.decimal128(5, 2), ["-1.28", "1.28"], "DECIMAL(5, 2)"),
    "decimal sign": _decimal(pa.decimal128(5, 2), ["-1.29", "0.00"], "DECIMAL(5, 2)"),
    "decimal 38": _decimal(
        pa.decimal128(38, 38), ["0." + "9" * 38, "-0." + "0" * 37 + "1"], "DECIMAL(38, 38)"
    ),
    "decimal 76": _decimal(
        pa.decimal256(76, 6), ["9" * 70 + ".999999", "-" + "9" * 70 + ".000001"], "STRING"
    ),
    "hundreds": _decimal(pa.decimal128(5, -2), ["1200", "-9999900"], "STRING"),
    "string": _same(pa.string(), ['"\\\n\0é🦀', ""], "string", "STRING"),
    "large string": _same(pa.large_string(), ["a", "null"], "string", "STRING"),
    "string view": _same(pa.string_view(), ["a", "longer than twelve bytes"], "string", "STRING"),
    "dictionary": _same(pa.dictionary(pa.int8(), pa.string()), ["a", "b"], "string", "STRING"),
    "json": _same(pa.json_(), ['{"a":1}', "[]"], "string", "STRING"),
    "binary": _same(pa.binary(), [b"\xff\0\xfe", b""], "bytes", "BYTES"),
    "large binary": _same(pa.large_binary(), [b"\xfb\xff", b"a"], "bytes", "BYTES"),
    "fixed binary": _same(pa.binary(2), [b"\0\0", b"\xff\xff"], "bytes", "BYTES"),
    "uuid": _same(pa.uuid(), [bytes(16), bytes(range(16))], "bytes", "BYTES"),
    "date32": _counted(pa.date32(), [-1, 2932897], "Date", "DATE", ["1969-12-31", "+10000-01-01"]),
    "date64": _counted(
        pa.date64(), [0, 86_400_000], "Timestamp", "TIMESTAMP_LTZ(3)", [f"{_EPOCH}Z", "1970-01-02T00:00:00Z"]
    ),
    "seconds": _counted(pa.timestamp("s"), [-1, 0], "Timestamp", "TIMESTAMP(0)", [_EVE, _EPOCH]),
    "millis": _counted(
        pa.timestamp("ms", "UTC"),
        [-1, 1],
        "Timestamp",
        "TIMESTAMP_LTZ(3)",
        [f"{_EVE}.999Z", f"{_EPOCH}.001Z"],
    ),
    "micros": _counted(
        pa.timestamp("us", "Asia/Tokyo"),
        [-1, 1],
        "MicroTimestamp",
        "TIMESTAMP_LTZ(6)",
        [f"{_EVE}.999999Z", f"{_EPOCH}.000001Z"],
    ),
    "nanos": _counted(
        pa.timestamp("ns"),
        [-1, 1],
        "NanoTimestamp",
        "TIMESTAMP(9)",
        [f"{_EVE}.999999999", f"{_EPOCH}.000000001"],
    ),
    "time s": _counted(pa.time32("s"), [0, 86_399], "Time", "TIME(0)", ["00:00:00", "23:59:59"]),
    "time ms": _counted(pa.time32("ms"), [0, 1], "Time", "STRING", ["00:00:00.000", "00:00:00.001"]),
    "time us": _counted(
        pa.time64("us"), [0, 1], "MicroTime", "STRING", ["00:00:00.000000", "00:00:00.000001"]
    ),
    "time ns": _counted(
        pa.time64("ns"), [0, 1], "NanoTime", "STRING", ["00:00:00.000000000", "00:00:00.000000001"]
    ),
    "duration s": _same(pa.duration("s"), [-1, 2**63 - 1], "int64", "BIGINT"),
    "duration ns": _same(pa.duration("ns"), [0, 5], "int64", "BIGINT"),
    "vector": _same(pa.list_(pa.float32(), 2), [[0.1, 2.5], [1, 0]], "FloatVector<float32>", "ARRAY<FLOAT>"),
    "doubles": _same(pa.list_(pa.float64(), 1), [[0.1], [1e300]], "DoubleVector<float64>", "ARRAY<DOUBLE>"),
    "halves": Case(
        pa.FixedSizeListArray.from_arrays(pa.array(np.array([0.5, np.nan], "f2")), 1),
        "FloatVector<float32>",
        [[0.5], [None]],
        "ARRAY<FLOAT>",
        [[0.5], [None]],
    ),
    "bits": _same(pa.list_(pa.uint8(), 2), [[0, 255], [1, 2]], "array<int16>", "ARRAY<SMALLINT>"),
    "multivector": _same(
        pa.list_(pa.list_(pa.float32(), 2)),
        [[[0.5, 1], [2, 3]], []],
        "array<FloatVector<float32>>",
        "ARRAY<ARRAY<FLOAT>>",
    ),
    "list": _same(
        pa.list_(pa.uint64()), [[2**64 - 1, None, 0], []], "array<Decimal>", "ARRAY<DECIMAL(20, 0)>"
    ),
    "large list": _same(pa.large_list(pa.binary()), [[b"\xff"], [None]], "array<bytes>", "ARRAY<BYTES>"),
    "dates": _counted(
        pa.list_(pa.date32()), [[-1, None], []], "array<Date>", "ARRAY<DATE>", [["1969-12-31", None], []]
    ),
    "nulls": _same(pa.list_(pa.null()), [[None], []], "array<string>", "ARRAY<STRING>"),
    "struct": Case(pa.array(_POINTS, _POINT), "Json", _POINTS_JSON, _POINT_ROW, _POINTS),
    "structs": Case(
        pa.array([_POINTS, []], pa.list_(_POINT)),
        "array<Json>",
        [_POINTS_JSON, []],
        f"ARRAY<{_POINT_ROW}>",
        [_POINTS, []],
    ),
    "map": Case(
        pa.array([[("a", 1)], []], pa.map_(pa.string(), pa.int8())),
        "Json",
        ['{"a":1}', "{}"],
        "MAP<STRING, TINYINT>",
        [{"a": 1}, {}],
    ),
    "map by number": Case(
        pa.array([[(1, "a")], []], pa.map_(pa.int8(), pa.string())),
        "Json",
        ['[{"key":1,"value":"a"}]', "[]"],
        "ARRAY<ROW<`key` TINYINT, `value` STRING>>",
        [[{"key": 1, "value": "a"}], []],
    ),
    "blob": Case(
        lance.blob_array([b"\xff\0", b"a"]),
        "string",
        ["base64:/wA=", "base64:YQ=="],
        "STRING",
        ["base64:/wA=", "base64:YQ=="],
    ),
    "it's; --select": _same(pa.string(), ["a", "b"], "string", "STRING"),
}


def write_every_type(path):
    """Rows 0 and 1 hold each case's values, and row 2 nulls. The key is `n`."""
    columns = {
        name: case.values.take(pa.array([0, 1, None]))
        for name, case in CASES.items()
        if name != "string view"
    }
    columns["string view"] = pa.array([*CASES["string view"].in_flink, None], pa.string_view())
    table = pa.table({"n": pa.array([0, 1, 2], pa.int32()), **columns})
    return lance.write_dataset(table, path, data_storage_version="2.2")


def expected_rows(consumer):
    """The table's rows as `in_connect` or `in_flink` has them."""
    return [
        {"n": n} | {name: [*getattr(case, consumer), None][n] for name, case in CASES.items()}
        for n in range(3)
    ]
