"""The rows that the benchmark's graphs hold. A row is known by its number."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from lance.blob import BlobType, blob_array

DIMENSIONS = 768
BLOB_BYTES = 500_000

SCHEMA = "node Person {\n  handle: String @key\n  name: String\n  age: I32?\n  city: String?\n}\n"
NARROW = {"age": pa.int32(), "city": pa.string(), "handle": pa.string(), "name": pa.string()}
EXTRAS = {"embedding": pa.list_(pa.float32(), DIMENSIONS), "photo": BlobType()}

_CITIES = pa.array(["Lisbon", "Nairobi", "Osaka", "Quito", "Tallinn", "Zürich", None])


def keys(numbers):
    """Distinct, and scattered like hashes: keys that come in order would spare every reader its sort."""
    scattered = np.asarray(numbers, np.uint64) * np.uint64(2_654_435_761) % np.uint64(1 << 32)
    return pc.binary_join_element_wise("p", pc.utf8_lpad(pa.array(scattered).cast(pa.string()), 10, "0"), "")


def key(number):
    return keys([number])[0].as_py()


def rows(numbers, edition=0, extra=None):
    """Two editions of a row differ in `age`. `extra` names one of `EXTRAS`."""
    numbers = np.asarray(numbers, np.int64)
    handles = keys(numbers)
    columns = {
        "id": handles,
        "age": pa.array(18 + numbers % 60 + edition, pa.int32()),
        "city": _CITIES.take(numbers % len(_CITIES)),
        "handle": handles,
        "name": pc.binary_join_element_wise("Person number", pa.array(numbers).cast(pa.string()), " "),
    }
    random = np.random.default_rng(int(numbers[0]))
    if extra == "embedding":
        floats = random.standard_normal(len(numbers) * DIMENSIONS, np.float32) / np.float32(DIMENSIONS**0.5)
        columns[extra] = pa.FixedSizeListArray.from_arrays(floats, DIMENSIONS)
    elif extra == "photo":
        columns[extra] = blob_array([random.bytes(BLOB_BYTES) for _ in numbers])
    return pa.table(columns)


def padded(numbers, size):
    """Rows whose values take `size` bytes on average, most of them in a `note` of random letters."""
    table = rows(numbers)
    texts = sum(
        pc.sum(pc.binary_length(table[name])).as_py() or 0 for name in ("id", "city", "handle", "name")
    )
    length = size - round(texts / len(table)) - NARROW["age"].byte_width
    letters = np.random.default_rng(0).integers(ord("a"), ord("z") + 1, len(table) * length, np.uint8)
    return table.append_column("note", pa.array(letters.view(f"S{length}")).cast(pa.string()))
