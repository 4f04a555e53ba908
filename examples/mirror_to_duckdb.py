"""Keeps a DuckDB file equal to a source, with each change applied exactly once.

    python mirror_to_duckdb.py SOURCE DATABASE [SETTINGS_FILE]

A batch and its position are committed in one transaction, so a crash keeps both or neither. After a gap, `read_back`
shows a table, and only the rows that differ come again. If its columns have changed, the table is made again instead.
"""

import sys
from typing import Any

import duckdb

from omnifeed.connector import Batch, subscribe


def mirror(source: str, database: str, settings: Any = None, *, follow: bool = True) -> None:
    with duckdb.connect(database) as db:
        db.execute(
            "CREATE TABLE IF NOT EXISTS _omnifeed AS SELECT NULL::TEXT AS position, 0::BIGINT AS changes"
        )
        reshaped: set[str] = set()
        while type := follow_source(db, source, settings, follow, reshaped):
            reshaped.add(type)


def follow_source(
    db: duckdb.DuckDBPyConnection, source: str, settings: Any, follow: bool, reshaped: set[str]
) -> str | None:
    """Stops at a type whose table was shown with other columns than it has now, and returns its name."""
    shown: set[str] = set()

    def read_back(type: str) -> Any:
        if type in reshaped or (type,) not in db.execute("SHOW TABLES").fetchall():
            reshaped.discard(type)
            return None
        shown.add(type)
        return db.sql(f"FROM {quoted(type)}")

    [(position,)] = db.execute("SELECT position FROM _omnifeed").fetchall()
    with subscribe(
        source, position=position, follow=follow, settings=settings, read_back=read_back
    ) as batches:
        for batch in batches:
            if batch.type in shown and not batch.truncate and not has_same_columns(db, batch):
                return batch.type
            shown.discard(batch.type)
            db.begin()
            apply(db, batch)
            changes = len(batch.upserts) + len(batch.deletes)
            db.execute("UPDATE _omnifeed SET position = ?, changes = changes + ?", [batch.position, changes])
            db.commit()
    return None


def has_same_columns(db: duckdb.DuckDBPyConnection, batch: Batch) -> bool:
    ours, theirs = db.sql(f"FROM {quoted(batch.type)}"), db.from_arrow(batch.upserts)
    return (ours.columns, ours.types) == (theirs.columns, theirs.types)


def apply(db: duckdb.DuckDBPyConnection, batch: Batch) -> None:
    table, key = quoted(batch.type), batch.deletes.column_names
    if batch.truncate:  # The columns may have changed too, so the table is made again.
        db.execute(f"DROP TABLE IF EXISTS {table}")
    if not (len(batch.upserts) or len(batch.deletes)):
        return
    db.register("_upserts", batch.upserts)
    db.register("_deletes", batch.deletes)
    db.execute(f"CREATE TABLE IF NOT EXISTS {table} AS FROM _upserts LIMIT 0")
    if not db.execute(f"SELECT 1 FROM {table} LIMIT 1").fetchall():
        # While a table has no rows, no batch tells of a change to its columns.
        db.execute(f"CREATE OR REPLACE TABLE {table} AS FROM _upserts LIMIT 0")
    for name, type, *_ in db.execute("DESCRIBE _upserts").fetchall():
        db.execute(f"ALTER TABLE {table} ADD COLUMN IF NOT EXISTS {quoted(name)} {type}")
    same_key = " AND ".join(f"old.{name} IS NOT DISTINCT FROM new.{name}" for name in map(quoted, key))
    for changed in ("_deletes", "_upserts"):
        db.execute(f"DELETE FROM {table} AS old USING {changed} AS new WHERE {same_key}")
    db.execute(f"INSERT INTO {table} BY NAME FROM _upserts")


def quoted(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


if __name__ == "__main__":
    mirror(*sys.argv[1:])
