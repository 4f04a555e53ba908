"""A consumer of `subscribe` that holds its rows in dicts, and checks what every batch promises."""

from itertools import islice

import lance

from omnifeed.connector import subscribe

KEYED = {"source": {"key": ["id"]}}
SMALL_BATCHES = {"kafka": {"max_transaction_events": 2}}


class Replica:
    """Resumes by position, or with `state` by that file."""

    def __init__(self, source, settings=None, state=None):
        self.source, self.settings, self.state = source, settings or {}, state
        self.types, self.position, self.batches = {}, None, []
        self.read_back = None

    def pull(self, most=None, settings=None, *, ack=lambda: True):
        """One life of the consumer, which ends at the head or after `most` batches. Returns those."""
        resume = {"state": self.state} if self.state else {"position": self.position}
        with subscribe(
            self.source,
            follow=False,
            settings=self.settings | (settings or {}),
            read_back=self.read_back,
            **resume,
        ) as batches:
            taken = []
            for batch in islice(batches, most):
                self.apply(batch)
                taken.append(batch)
                if self.state and ack():
                    batch.ack()
        return taken

    def apply(self, batch):
        if batch.truncate:
            self.types.pop(batch.type, None)
        rows, key = self.types.setdefault(batch.type, {}), batch.deletes.column_names
        for gone in batch.deletes.to_pylist():
            held = rows.pop(tuple(gone.values()), None)
            assert held or self.state, "exactly once, a key is deleted only while it is held"
        for row in batch.upserts.to_pylist():
            rows[tuple(row[name] for name in key)] = row
        self.position = batch.position
        self.batches.append(batch)

    @property
    def rows(self):
        return {type: comparable(rows.values()) for type, rows in self.types.items() if rows}


def comparable(rows):
    """Without nulls, since rows from before a column was added lack it."""
    return sorted(repr(sorted(item for item in row.items() if item[1] is not None)) for row in rows)


def tables_in(folder):
    """What `Replica.rows` must be, as pylance reads it."""
    found = {path.stem: lance.dataset(path).to_table().to_pylist() for path in folder.glob("*.lance")}
    return {name: comparable(rows) for name, rows in found.items() if rows}


def outline(batches):
    """Each batch in words, such as `docs truncate +1 +2 -3 end`."""
    return [
        " ".join(
            [
                batch.type,
                *["truncate"] * batch.truncate,
                *(f"+{id}" for id in batch.upserts["id"].to_pylist()),
                *(f"-{id}" for id in batch.deletes["id"].to_pylist()),
                *["end"] * batch.ends_commit,
            ]
        )
        for batch in batches
    ]
