"""Tenants under one folder: graphs, folders of tables, and single tables."""

import pyarrow as pa

from tests.support.tables import write
from tests.support.writer import GraphWriter


def graph(root, name, ids=("ada",), secret="ssn"):
    """It has people, whose `secret` holds `hidden`, and no `Knows` edge."""
    nodes = {"Person": {"name": pa.string(), secret: pa.string()}}
    writer = GraphWriter(root / f"{name}.omni", nodes, {"Knows": ("Person", "Person", {})})
    writer.commit(append={"Person": [{"id": id, "name": name, secret: "hidden"} for id in ids]})
    return writer


def folder(root, name, ids=(1,), secret="ssn", table="users"):
    """Adds rows to a table of the tenant's folder, and returns that table's path."""
    path = root / name / f"{table}.lance"
    write(path, pa.Table.from_pylist([{"id": id, "name": name, secret: "hidden"} for id in ids]))
    return path
