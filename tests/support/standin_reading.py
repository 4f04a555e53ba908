"""Reads a source as the connector does, without Kafka, to compare routes and to replay histories."""

import json
from dataclasses import asdict
from itertools import pairwise

import pyarrow as pa

from omnifeed import feed
from omnifeed.store import Commit
from omnifeed.store.columns import match_columns
from omnifeed.store.errors import Gap, NotServed
from tests.support.graphs import exactly


def values(table):
    """Rows in a form whose == is exact, with dates and times as their counts."""
    if table is None:
        return None

    def counting(type):
        if pa.types.is_list(type):
            return pa.list_(counting(type.value_type))
        return {pa.date32(): pa.int32(), pa.timestamp("ms", "UTC"): pa.int64()}.get(type, type)

    return table.cast(pa.schema([(field.name, counting(field.type)) for field in table.schema])).to_pylist()


def events(emits):
    """Everything that a record is made from, one tuple per change."""
    found = []
    for emit in emits:
        type = emit.type.kind, emit.type.public_id or emit.type.id, emit.type.name
        schema = (emit.after if emit.after is not None else emit.before).schema
        columns = [(field.name, field.type) for field in schema]
        before, after = values(emit.before), values(emit.after)
        for n, op in enumerate(emit.ops):
            images = before[n] if emit.has_before[n] else None, after[n] if emit.has_after[n] else None
            found.append((type, int(op), columns, exactly(list(images))))
    return found


def history_events(source):
    """{commit: its events}, read from the first commit on."""
    return {
        after: events(feed.changes(source.snapshot(before), source.snapshot(after)))
        for before, after in pairwise(source.commits())
    }


def through_checkpoint(commit):
    return Commit(**json.loads(json.dumps(asdict(commit))))


class Replica:
    """Keeps a copy of a graph by its changes and schema changes alone, and reconciles when told to.

    `applied` lists each (commit id, type name, id, before, after); `reconciled` the names of types that
    needed a baseline; `gaps` the commits that were lost.
    """

    def __init__(self, source, position):
        snapshot = source.snapshot(position)
        self.position = through_checkpoint(snapshot.commit)
        self.rows = {id: {} for id in snapshot.pins}
        self.applied, self.reconciled, self.gaps = [], [], []
        self._stale = set() if position.parent_id is None else set(snapshot.pins)

    def state(self, source):
        return {pin.type.name: self.rows[id] for id, pin in source.snapshot(self.position).pins.items()}

    def catch_up(self, source):
        self.follow(source, source.commits(self.position))
        while self._stale:
            anchor = source.anchor()
            self.follow(source, [c for c in source.commits(self.position) if c.version <= anchor.version])
            snapshot = source.snapshot(self.position)
            for id in self._stale & snapshot.pins.keys():
                table = snapshot.pins[id].open()
                self.rows[id] = {row["id"]: row for batch in table.scan() for row in values(batch)}
                self.reconciled.append(table.type.name)
            self._stale.clear()
            self.position = through_checkpoint(snapshot.commit)

    def follow(self, source, commits):
        for commit in commits:
            before, after = source.snapshot(self.position), source.snapshot(commit)
            for id, pin in after.pins.items():
                old = before.pins.get(id)
                self.rows.setdefault(id, {})
                if id not in self._stale and (old is None or old.state != pin.state):
                    self._apply(commit, old, pin.open())
            self.rows = {id: self.rows[id] for id in after.pins}
            self.position = through_checkpoint(commit)

    def _apply(self, commit, old, table):
        id = table.type.id
        try:
            batches = list(table.changes())
        except Gap as error:
            self._stale.add(id)
            self.gaps += [] if isinstance(error, NotServed) else [commit.id]
            return
        if old:
            was = match_columns(old.open().columns, table.columns)
            self.rows[id] = {
                key: {c.name: row[was[c.name].name] if c.name in was else None for c in table.columns}
                for key, row in self.rows[id].items()
            }
        for before, after in (pair for batch in batches for pair in zip(*map(values, batch), strict=True)):
            key = before["id"] or after["id"]
            before, after = (image if image["id"] else None for image in (before, after))
            self.applied.append((commit.id, table.type.name, key, before, after))
            self.rows[id].pop(key, None)
            if after:
                self.rows[id][key] = after
