"""Keeps a full-text index of companies, each with its people, in step with a graph.

    python search_index.py crm.omni search.db &
    sqlite3 search.db "SELECT id FROM companies WHERE companies MATCH 'staff: ada AND roles: engineer'"

omnifeed joins each company with its people, so this program keeps no state but the index. A batch and its position
are committed in one transaction, so a crash keeps both or neither.
"""

import sqlite3
import sys
from contextlib import closing

from omnifeed.connector import Batch, subscribe

SETTINGS = {
    "views": {
        "company": {
            "root": "Company",
            "properties": ["Company.name", "Person.name", "WorksAt.role"],
            "include": {"staff": {"path": ["~WorksAt"], "order_by": "name", "limit": 1000}},
        }
    },
    "select": {"types": ["company"]},
    "on_gap": "resnapshot",
}

# FTS5 finds a row quickly only by its number, so `numbers` gives each id one.
TABLES = """
CREATE VIRTUAL TABLE IF NOT EXISTS companies USING fts5(id UNINDEXED, name, staff, roles);
CREATE TABLE IF NOT EXISTS numbers (number INTEGER PRIMARY KEY, id TEXT UNIQUE);
CREATE TABLE IF NOT EXISTS progress AS SELECT NULL AS position;
"""


def index(source: str, database: str, *, follow: bool = True) -> None:
    with closing(sqlite3.connect(database)) as db:
        db.executescript(TABLES)
        [(position,)] = db.execute("SELECT position FROM progress")
        with subscribe(source, position=position, follow=follow, settings=SETTINGS) as batches:
            for batch in batches:
                with db:
                    apply(db, batch)
                    db.execute("UPDATE progress SET position = ?", [batch.position])


def apply(db: sqlite3.Connection, batch: Batch) -> None:
    if batch.truncate:
        db.execute("DELETE FROM companies")
        db.execute("DELETE FROM numbers")
    documents = batch.upserts.to_pylist()
    for changed in (*batch.deletes.to_pylist(), *documents):
        db.execute("DELETE FROM companies WHERE rowid = (SELECT number FROM numbers WHERE id = :id)", changed)
        db.execute("DELETE FROM numbers WHERE id = :id", changed)
    for company in documents:
        number = db.execute("INSERT INTO numbers (id) VALUES (:id)", company).lastrowid
        staff = "\n".join(person["name"] or "" for person in company["staff"])
        roles = "\n".join(person["edge"]["role"] or "" for person in company["staff"])
        db.execute(
            "INSERT INTO companies (rowid, id, name, staff, roles) VALUES (?, ?, ?, ?, ?)",
            [number, company["id"], company["name"], staff, roles],
        )


if __name__ == "__main__":
    index(*sys.argv[1:])
