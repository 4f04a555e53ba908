"""A consumer of `subscribe` with `read_back` and a state file, which keeps a folder's rows in SQLite."""

import json
import os
import signal
import sqlite3
from contextlib import closing
from pathlib import Path

import pyarrow as pa

from omnifeed.connector import subscribe


def follow(source, folder, settings, fatal_write=None):
    """Sends itself SIGKILL before that write, counted from when it is first asked to show its rows."""
    db, writes = _connect(folder), None

    def read_back(name):
        nonlocal writes
        writes = writes or 0
        return pa.Table.from_pylist(list(held(folder, name).values()))

    def before_a_write():
        nonlocal writes
        if writes is None:
            return
        if writes == fatal_write:
            os.kill(os.getpid(), signal.SIGKILL)
        writes += 1

    state = Path(folder, "subscriber.state")
    for batch in subscribe(source, state=state, settings=settings, read_back=read_back):
        assert not batch.truncate, f"{batch.type} was truncated"
        deletes = [(batch.type, id) for id in batch.deletes["id"].to_pylist()]
        upserts = [(batch.type, row["id"], json.dumps(row)) for row in batch.upserts.to_pylist()]
        before_a_write()
        with db:
            db.executemany("DELETE FROM rows WHERE name = ? AND id = ?", deletes)
        before_a_write()
        with db:
            db.executemany("REPLACE INTO rows VALUES (?, ?, ?)", upserts)
        before_a_write()
        batch.ack()


def held(folder, name):
    """A table's rows by key, as the consumer has them."""
    with closing(_connect(folder)) as db:
        rows = db.execute("SELECT id, image FROM rows WHERE name = ?", [name])
        return {id: json.loads(image) for id, image in rows}


def _connect(folder):
    db = sqlite3.connect(Path(folder, "subscriber.db"), timeout=60)
    db.execute("CREATE TABLE IF NOT EXISTS rows (name, id, image, PRIMARY KEY (name, id))")
    return db
