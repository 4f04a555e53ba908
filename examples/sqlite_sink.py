"""A sink that appends every change to a table in SQLite, exactly once, without Kafka.

    python examples/sqlite_sink.py omnifeed.yaml changes.db

The runner gives it retries, /readyz and /metrics, at the settings' `metrics.listen`.
"""

import json
import sqlite3
import sys
from collections.abc import Iterator
from contextlib import closing, contextmanager

from omnifeed.connector.runtime.standalone import run_sink
from omnifeed.connector.settings.load import load_settings
from omnifeed.connector.sinks.sink import EventBatch, Sink, SinkUnreachable, Step, Truncate
from omnifeed.connector.state.checkpoint import Checkpoint
from omnifeed.connector.state.codec import decode_checkpoint, encode_checkpoint
from omnifeed.feed import Emit

SCHEMA = """
CREATE TABLE IF NOT EXISTS changes (stream TEXT, op TEXT, key TEXT, before TEXT, after TEXT);
CREATE TABLE IF NOT EXISTS checkpoint (id INTEGER PRIMARY KEY, value BLOB);
"""


class SqliteSink(Sink):
    def __init__(self, path: str) -> None:
        self._path = path

    def load(self) -> Checkpoint | None:
        with self._transaction() as db:
            db.executescript(SCHEMA)
            row = db.execute("SELECT value FROM checkpoint").fetchone()
        return decode_checkpoint(row[0]) if row else None

    def write(self, step: Step) -> None:
        """The records and the checkpoint share a transaction, which is what makes it exactly once."""
        with self._transaction() as db:
            db.executemany("INSERT INTO changes VALUES (?, ?, ?, ?, ?)", changes_in(step))
            db.execute("REPLACE INTO checkpoint VALUES (1, ?)", [encode_checkpoint(step.checkpoint)])

    @contextmanager
    def _transaction(self) -> Iterator[sqlite3.Connection]:
        try:
            with closing(sqlite3.connect(self._path, timeout=0.5)) as db, db:
                yield db
        except sqlite3.OperationalError as error:  # Locked, or the disk is full. The runner tries again.
            raise SinkUnreachable(f"{self._path} cannot be written: {error}.") from error


def changes_in(step: Step) -> Iterator[tuple[str | None, ...]]:
    """Transaction markers and schema records are left out."""
    streams = step.checkpoint.streams
    for record in step.records:
        if isinstance(record, Truncate):  # Readers must forget the stream's rows. A snapshot follows.
            yield streams[record.stream].collection, "truncate", None, None, None
        elif isinstance(record, EventBatch) and isinstance(record.rows, Emit):
            stream = streams[record.source.type.id].collection
            for row in record.rows.to_table().to_pylist():
                yield stream, row["op"], as_json(row["key"]), as_json(row["before"]), as_json(row["after"])


def as_json(value: object) -> str | None:
    return None if value is None else json.dumps(value, default=str)


if __name__ == "__main__":
    run_sink(load_settings(sys.argv[1]), SqliteSink(sys.argv[2]))
