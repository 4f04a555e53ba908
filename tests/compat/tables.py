"""Writes the plain tables of the scenarios. `1/` and `2/` hold them as they stood at two moments.

Each function ran once, and its archive in `recordings/` is what counts. New tables need a new function.
"""

import shutil
import tarfile
import tempfile
from datetime import timedelta
from pathlib import Path

import lance
import pyarrow as pa

FOLDER = Path(__file__).with_name("recordings")


def _write(path, mode="create", **columns):
    return lance.write_dataset(pa.table(columns), path, mode=mode)


def _first_tables(folder):
    numbers, path = list(range(6)), folder / "1/orders.lance"
    orders = _write(path, region=["eu", "ü/s"] * 3, number=numbers, total=[n / 4 for n in numbers])
    orders.update({"total": "total + 1"}, "number < 2")
    orders.add_columns({"tax": "total / 2"})
    orders.delete("number = 3")
    orders.alter_columns({"path": "tax", "name": "vat"})
    _write(path, "append", region=["eu"], number=[9], total=[-0.0], vat=pa.array([None], "float64"))

    for name in ("audit", "carts", "items"):
        _write(folder / f"1/shop/{name}.lance", id=numbers, label=[f"{name} {n}" for n in numbers])
    shutil.copytree(folder / "1/shop", folder / "2/shop", ignore=shutil.ignore_patterns("carts.lance"))
    _write(folder / "2/shop/audit.lance", "append", id=[6], label=["unselected"])
    lance.dataset(folder / "2/shop/items.lance").update({"label": "'sold'"}, "id > 0")
    _write(folder / "2/shop/users.lance", id=numbers, label=[f"user {n}" for n in numbers]).delete("id = 2")


def _second_tables(folder):
    def later(name):
        return lance.dataset(shutil.copytree(folder / "1" / name, folder / "2" / name))

    numbers = list(range(10))
    _write(folder / "1/clicks.lance", page=[f"/{n % 7}" for n in numbers], ms=[n % 7 for n in numbers])
    clicks = later("clicks.lance")
    clicks.update({"ms": "ms + 10"}, "ms < 4")
    _write(clicks.uri, "append", page=["/6"] * 2, ms=[6] * 2)

    _write(
        folder / "1/patients.lance",
        id=numbers,
        ward=["east", "west"] * 5,
        age=[30 + n for n in numbers],
        phone=[f"555-{n}" for n in numbers],
        notes=[f"note {n}" for n in numbers],
        contact=[{"email": f"{n}@example.com", "city": "Oslo"} for n in numbers],
    )
    patients = later("patients.lance")
    patients.update({"ward": "'north'", "age": "age + 1"}, "id < 6")
    patients.alter_columns({"path": "phone", "name": "mobile"})
    patients.add_columns({"score": "id * 2"})
    patients.delete("id = 7")

    _write(folder / "1/letters.lance", id=[*numbers, None], body=["short"] * 9 + ["long " * 2000, "no key"])
    letters = later("letters.lance")
    letters.update({"body": "repeat('long ', 2000)"}, "id = 1")
    letters.update({"body": "'corrected'"}, "id > 3")

    _write(folder / "1/stock.lance", id=numbers, count=numbers)
    stock = later("stock.lance")
    stock.update({"count": "count + 1"}, "id < 6")
    stock.delete("id = 8")
    _write(stock.uri, "append", id=[10], count=[0]).cleanup_old_versions(timedelta(0))

    _write(folder / "1/readings.lance", id=[n * 37 % 170 for n in range(170)]).delete("id = 5")
    for name in ("a", "b", "c"):
        _write(folder / f"1/queues/{name}.lance", id=list(range(40)))


ARCHIVES = {"tables": _first_tables, "tables-2": _second_tables}


def write_missing_archives():
    def anonymous(member):
        return member.replace(uid=0, gid=0, uname="", gname="", deep=False)

    for name, write in ARCHIVES.items():
        path = FOLDER / f"{name}.tar.xz"
        if path.exists():
            continue
        with tempfile.TemporaryDirectory() as folder:
            write(Path(folder))
            with tarfile.open(path, "w:xz") as archive:
                for moment in ("1", "2"):
                    archive.add(Path(folder, moment), moment, filter=anonymous)
