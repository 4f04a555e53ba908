"""Judges the topics of a folder. It knows the tables only as Lance reads them, never by omnifeed's readers."""

import json
from itertools import groupby

from tests.faults.checker import check_transactions, in_key_order, require, seq_of, transaction_of


def judge_folder(data, markers, history, heads, *, gaps=False):
    """Returns the events by `seq`, or raises the first `Violation`.

    `data` maps each table to its topic's committed records, and `history` each (table, version) to {key: its rows}.
    With `gaps`, versions may be passed over and commits cut short, and `history` may lack a version.
    """
    events = {table: in_key_order(table, records) for table, records in data.items()}
    merged = sorted((event for some in events.values() for event in some), key=seq_of)
    check_transactions(merged, markers, interleaved=True)
    for table in {*events, *heads}:
        versions = {version: history.get((table, version)) for version in range(1, heads[table] + 1)}
        replay = _Replay(table, versions, gaps)
        for _, transaction in groupby(events.get(table, ()), transaction_of):
            replay.take(list(transaction))
        replay.arrive(heads[table])
        require(versions[heads[table]] is not None, "complete", f"the head of {table} was not read")
    return merged


def check_whole_commits(events, checkpoints, most, slow_ms):
    """No Kafka transaction may end inside a commit of at most `most` events, unless that had taken `slow_ms`.

    `checkpoints` are the checkpoint topic's records. Those that end a Kafka transaction name the open commits.
    """
    commits = {}
    for event in events:
        commits.setdefault(transaction_of(event), []).append(event)
    for record in checkpoints:
        open = record.value and json.loads(record.value).get("open")
        if open and open["commit"] and open["counts"] and len(own := commits[open["id"]]) <= most:
            slow = record.timestamp_ms - own[0]["ts_ms"] >= slow_ms
            require(slow, "whole", f"{open['id']} has {len(own)} events, and was split")


def holds_one_row_of_each_key(held, rows):
    return held.keys() == rows.keys() and all(row in rows[key] for key, row in held.items())


class _Replay:
    """One topic's rows, and the version that they stand at."""

    def __init__(self, table, versions, gaps):
        self._table, self._versions, self._gaps = table, versions, gaps
        self._rows, self._at = {}, None

    def take(self, events):
        version, id = int(events[0]["source"]["commit_id"]), transaction_of(events[0])
        place, keys = f"{self._table} in {id}", [event["id"] for event in events]
        is_commit = not id.startswith(("snapshot:", "repair:"))
        require(len(set(keys)) == len(keys), "once", f"{place} has a key twice")
        require(version in self._versions, "source", f"{place} is from a version that was never made")
        require(version - is_commit >= (self._at or 0), "order", f"{place} goes back from {self._at}")
        is_net_diff = self._gaps and events[0]["source"].get("reason") == "gap"
        if is_commit and not is_net_diff:
            self.arrive(version - 1)
        elif not self._gaps:
            reason = events[0]["source"].get("reason")
            require(reason in (None, "resnapshot"), "complete", f"{place} replaces changes, for {reason}")
            if self._at:
                self.arrive(version)
        rows = self._versions[version]
        for event in events:
            key, held = event["id"], self._rows.pop(event["id"], None)
            if event["op"] != "r" and not (is_commit and self._may_have_been_repeated(key, version)):
                op = {(0, 1): "c", (1, 1): "u", (1, 0): "d"}.get((bool(held), bool(event["after"])))
                right = event["op"] == op and event["before"] == held != event["after"]
                require(right, "images", f"{place}: {event} follows {held}")
            if rows is not None:
                require(event["after"] in rows.get(key, [None]), "source", f"{place}: {event}")
            if event["after"]:
                self._rows[key] = event["after"]
        self._at = version
        if not self._gaps:
            self.arrive(version)

    def arrive(self, version):
        """No version up to this one may have changed the table without an event."""
        for at in range(version if self._gaps or self._at is None else self._at, version + 1):
            rows = self._versions.get(at, {})
            right = rows is None or holds_one_row_of_each_key(self._rows, rows)
            require(right, "complete", f"{self._table} differs from its version {at}")
        self._at = version

    def _may_have_been_repeated(self, key, version):
        """Then `keep_one` may give another of its rows as the before image."""
        sides = (self._versions.get(at, {}) for at in (version - 1, version))
        return any(rows is None or len(rows.get(key, ())) > 1 for rows in sides)
