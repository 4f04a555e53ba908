"""Replays a table's topic, and compares it with the rows of each version. It uses none of omnifeed's code."""

from collections import Counter
from itertools import groupby

from tests.support.kafka import Record

Versions = dict[int, list[dict]]


def canonical(row: dict | None, columns) -> tuple | None:
    """A row as far as it shows in these columns. Renaming a column or adding a null one does not change it."""
    if row is None:
        return None
    shown = {_first_name(name) for name in columns}
    values = {_first_name(name): value for name, value in row.items() if value is not None}
    return tuple(sorted((name, value) for name, value in values.items() if name in shown))


def _first_name(column: str) -> str:
    return column.partition("_renamed")[0]


class Replay:
    """`versions` has the images that each version should show. With `gaps`, commits may be missing or cut short."""

    def __init__(self, versions: Versions, *, keyless: bool = False, gaps: bool = False) -> None:
        self._versions, self._keyless, self._gaps = versions, keyless, gaps
        self._held: dict[bytes, list[dict]] = {}  # By the record's key. Only a keyless table has copies.
        self._at = 0

    def judge(self, records: list[Record]) -> None:
        events = [(record.key, record.json()) for record in records if record.value]
        events.sort(key=lambda each: each[1]["source"]["seq"])
        for _, transaction in groupby(events, lambda each: each[1]["transaction"]["id"]):
            self._take(list(transaction))
        self._arrive(max(self._versions))

    def _take(self, transaction: list[tuple[bytes, dict]]) -> None:
        first = transaction[0][1]
        version = int(first["source"]["commit_id"])
        is_commit = not first["transaction"]["id"].startswith(("snapshot:", "repair:"))
        assert version - is_commit >= self._at, f"version {version} comes again after {self._at}"
        is_republished = first["source"].get("reason") in ("schema_change", "resnapshot")
        if is_republished:
            is_whole = len(transaction) == len(self._versions[version])
            assert is_whole or first["source"]["snapshot"] == "incremental", (
                "a new snapshot must have every row"
            )
            self._arrive(version)
        elif not self._gaps:
            assert is_commit or version == 1, f"a snapshot of version {version} replaces changes"
            self._arrive(version - 1)
        for key, event in transaction:
            self._apply(self._held.setdefault(key, []), event, may_repeat=self._gaps or is_republished)
            if after := event["after"]:
                assert canonical(after, after) in self._images(version), f"version {version} lacks {after}"
        self._at = version
        if not self._gaps:
            self._arrive(version)

    def _apply(self, copies: list[dict], event: dict, *, may_repeat: bool) -> None:
        op, before, after = event["op"], event["before"], event["after"]
        if op in "ud":
            assert copies, f"{event} changes a row that is not there"
            held = copies.pop()
            assert canonical(before, before) == canonical(held, before), f"{event} follows {held}"
            assert before != after, f"{event} changes nothing"
        elif not self._keyless:
            assert not copies or (op == "r" and may_repeat), f"{event} repeats a key"
            copies.clear()
        if after:
            copies.append(after)

    def _arrive(self, version: int) -> None:
        """No version up to this one may have changed the table without an event."""
        for at in range(version if self._gaps else max(self._at, 1), version + 1):
            columns = next(iter(self._versions[at]), ("id",))
            held = Counter(canonical(row, columns) for copies in self._held.values() for row in copies)
            assert held == self._images(at), f"the topic differs from version {at}"
        self._at = version

    def _images(self, version: int) -> Counter:
        return Counter(canonical(row, row) for row in self._versions[version])
