"""Decides which columns of a plain table are public, from one version to the next.

In a table that hides something, or has done so, a field is published only on evidence that it is a public one:

1. The table's lineage (`store/plain/lineage.py`) ties it to a public field of the version that was judged last, or
   shows that it was added while the hidden ones stayed.
2. It is read from a data file in which it was judged public before. If it was judged hidden there, it stays hidden.
3. No version was judged yet, and it lasts until the head, for whose names the rules are written.

Otherwise the table halts, and `unproven` words the setting that settles it. No file shows that a writer has itself put
hidden values in a public column, by computing them or by an overwrite that leaves the schema as it was.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

from ...feed.structs import Path
from ...store.lineage import Layout, Lineage, Trail
from ...store.model import Commit, FieldHistory, Partition, Table
from ..state.checkpoint import Evidence, Property, Stream, Verdicts
from .columns import properties_of
from .fields import Fields, with_rules
from .kinship import names_digest
from .rules import Rules, allows, hides
from .unproven import Unproven

# What is forgotten beyond these can only cost a halt, since it leaves a field without evidence.
_REMEMBERED_FILES = 32
_REMEMBERED_VERDICTS = 4


@dataclass(frozen=True)
class TableAt:
    """One version of a plain table."""

    history: FieldHistory
    commit: Commit
    table: Table

    @classmethod
    def head_of(cls, partition: Partition) -> TableAt:
        assert partition.field_history
        head = partition.snapshot(partition.head())
        (pin,) = head.pins.values()
        return cls(partition.field_history, head.commit, pin.open())

    @cached_property
    def columns(self) -> tuple[Property, ...]:
        return properties_of(self.table)

    @cached_property
    def layout(self) -> Layout:
        return self.history.layout(self.commit)


def is_as_judged(stream: Stream, now: TableAt, rules: Rules) -> bool:
    """Whether the commit after the one that was judged last leaves nothing to decide or to remember, as most do."""
    evidence = stream.evidence
    if evidence is None or stream.columns is None or evidence.shape != now.layout.shape:
        return False
    if evidence.created_at < rules.reviewed.get(stream.name, 0):  # The review must not outlast its versions.
        return False
    return set(now.layout.first_files).issubset(evidence.verdicts[0].files)


def judge(
    stream: Stream, now: TableAt, head: TableAt, rules: Rules, *, last: TableAt | None = None
) -> Stream:
    """The stream with this version's columns, their rules and the evidence. Halts if a public one has no evidence.

    `last` is the version that the stream's columns are from. It is needed only if the stream has no evidence yet.
    """
    if stream.evidence and not stream.evidence.ids:  # It was left out, and nothing of it was judged.
        stream = replace(stream, evidence=None)
    stream = _with_lifted_rules(stream, head, rules)
    return _Judgement(stream, now, head, rules, _Last.of(stream, now, last, rules)).conclude()


@dataclass(frozen=True)
class _Last:
    """The version that was judged last, under today's rules. It is empty if there was none."""

    trail: Trail | None = None
    fields: Fields = field(default_factory=lambda: Fields(()))
    ids: Mapping[Path, int] = field(default_factory=dict)
    rules: Mapping[int, tuple[str, ...]] = field(default_factory=dict)
    hidden: frozenset[int] = frozenset()

    @classmethod
    def of(cls, stream: Stream, now: TableAt, last: TableAt | None, rules: Rules) -> _Last:
        evidence = stream.evidence
        if stream.columns is None:
            return cls._from_evidence(evidence) if evidence else cls()
        # The allow-list is written with today's names, which may have been another column's then.
        bound = {key: "" if allows(key) else pattern for key, pattern in stream.rules.items()}
        fields = Fields(rules.bind_columns(stream.name, bound, stream.columns))
        trail, ids = _trail_and_ids(fields, evidence, now, last)
        by_id = {id: fields.rules.get(path, ()) for path, id in ids.items()}
        hidden = frozenset(ids[path] for path in fields.hidden if path in ids)
        return cls(trail, fields, ids, by_id, hidden)

    @classmethod
    def _from_evidence(cls, evidence: Evidence) -> _Last:
        """For a table that was dropped or left out for a while, and for a copy of another."""
        verdicts = evidence.verdicts[0]
        return cls(_trail_of(evidence), rules=_rules_by_id(verdicts), hidden=frozenset(verdicts.hidden))


def _trail_of(evidence: Evidence) -> Trail:
    return Trail(evidence.version, evidence.shape, evidence.ids, evidence.verdicts[0].files)


def _trail_and_ids(
    fields: Fields, evidence: Evidence | None, now: TableAt, last: TableAt | None
) -> tuple[Trail, Mapping[Path, int]]:
    """Where the lineage of the fields that were judged last starts, and the id that each of them had there."""
    if evidence and len(evidence.ids) == len(fields.stored_paths):
        return _trail_of(evidence), dict(zip(fields.stored_paths, evidence.ids, strict=True))
    for version in (last, now):
        if version and fields.are_like(version.columns):
            return version.layout.trail, version.layout.ids
    # That version is gone, and nothing was kept of it but its columns.
    return Trail(now.layout.version, "", (), ()), dict.fromkeys(fields.stored_paths, -1)


@dataclass
class _Recalled:
    """The earlier verdicts on a version's fields, from the data files that it shares with versions that were judged."""

    public: set[int] = field(default_factory=set)
    hidden: dict[int, tuple[str, ...]] = field(default_factory=dict)

    def add(self, verdicts: Verdicts, ids: Mapping[int, int]) -> None:
        """`ids` gives this version's id for each field of `verdicts` that it is proven to have."""
        rules = _rules_by_id(verdicts)
        self.public.update(ids[id] for id in verdicts.public if id in ids)
        for id in ids.keys() & verdicts.hidden:
            self.hidden[ids[id]] = (*self.hidden.get(ids[id], ()), *rules.get(id, ()))


class _Judgement:
    def __init__(self, stream: Stream, now: TableAt, head: TableAt, rules: Rules, last: _Last) -> None:
        self._stream, self._now, self._head, self._rules, self._last = stream, now, head, rules, last
        self._ids = now.layout.ids
        self._lineage = now.history.trace(last.trail, now.commit) if last.trail else Lineage()
        self._at_head = now.history.later_paths(now.commit, head.commit)
        self._earlier = self._verdicts_under_todays_rules()
        self._recalled = self._recall()
        self._in_use = self._allow_list_in_use()
        carried = {path: self._carried_to(path, id) for path, id in self._ids.items()}
        columns = with_rules(now.columns, carried)
        self._fields = Fields(
            rules.bind_columns(stream.name, stream.rules, columns, self._at_head, self._in_use)
        )

    def conclude(self) -> Stream:
        if not self._is_reviewed():
            unproven = Unproven(self._stream.name, self._now.commit, self._reviewed_until(), self._rules)
            unproven.require_none_since(self._last.fields, self._fields, *self._unproven_since_last())
            unproven.require_none_until_head(self._unproven_until_head())
        return replace(self._stream, columns=self._fields.columns, evidence=self._evidence())

    # What earlier versions say.

    def _verdicts_under_todays_rules(self) -> tuple[Verdicts, ...]:
        evidence = self._stream.evidence
        if evidence is None:
            return ()
        newest = _updated(evidence.verdicts[0], self._last.fields, self._last.ids)
        return (newest, *evidence.verdicts[1:])

    def _recall(self) -> _Recalled:
        """The head's files count too, for a version that is older than all that were judged."""
        recalled, head = _Recalled(), self._head.layout
        from_head = {head.ids[later]: self._ids[path] for path, later in self._at_head.items()}
        for verdicts in self._earlier:
            recalled.add(verdicts, {id: id for id in self._now.layout.ids_in(verdicts.files)})
            recalled.add(
                verdicts, {id: from_head[id] for id in head.ids_in(verdicts.files) if id in from_head}
            )
        return recalled

    def _allow_list_in_use(self) -> set[str]:
        evidence = self._stream.evidence
        listed = set(filter(allows, self._stream.rules))
        if evidence and self._stream.columns is None:
            return listed
        return listed & self._last.fields.all_rules.union(evidence.spent_rules if evidence else ())

    def _carried_to(self, path: Path, id: int) -> tuple[str, ...]:
        """A field that is neither proven to be an old one nor plainly added has the rules of the old one of its name."""
        if id in self._lineage.same:
            own = self._last.rules.get(self._lineage.same[id], ())
        elif self._lineage.sources(id) == frozenset():
            own = ()
        else:
            own = self._last.fields.rules.get(path, ())
        return (*own, *self._recalled.hidden.get(id, ()))

    # What lacks evidence.

    def _is_reviewed(self) -> bool:
        """The head may move on before the restart, so a review also covers the schema that was current at its time."""
        until, evidence = self._rules.reviewed.get(self._stream.name), self._stream.evidence
        if until is None:
            return False
        if self._now.commit.created_at <= until:
            return True
        is_pending = evidence is not None and evidence.created_at < until
        return is_pending and self._now.history.shape_at(until) == self._now.layout.shape

    def _reviewed_until(self) -> int:
        return max(self._head.commit.created_at, self._now.commit.created_at)

    def _unproven_since_last(self) -> tuple[list[Path], list[Path]]:
        """The published fields that were hidden, and those that may hold hidden values."""
        once_hidden, unknown = list[Path](), list[Path]()
        for path in self._fields.published:
            id = self._ids.get(path)
            if id is None or self._is_newly_listed(path):
                continue
            if id in self._recalled.hidden or self._lineage.same.get(id) in self._last.hidden:
                once_hidden.append(path)
            elif not self._has_evidence(path, id):
                unknown.append(path)
        return once_hidden, unknown

    def _is_newly_listed(self, path: Path) -> bool:
        """An entry that names a field for the first time is the operator's word that it is public."""
        if self._last.trail is None or self._stream.columns is None:
            return False
        listing = [key for key in self._fields.rules_around(path) if allows(key)]
        return not self._in_use.issuperset(listing)

    def _has_evidence(self, path: Path, id: int) -> bool:
        if id in self._recalled.public:
            return True
        sources = self._lineage.sources(id)
        if sources is not None:
            return sources.isdisjoint(self._last.hidden)
        stays_the_key = (
            path in self._fields.key and path in self._last.fields.key and self._last.ids.get(path) == id
        )
        return stays_the_key or not self._has_hidden_values

    @cached_property
    def _has_hidden_values(self) -> bool:
        """Whether a rule that is still in the settings hides a field, or has hidden one."""
        ever = {key for verdicts in self._earlier for key in verdicts.rules}
        ever.update(key for keys in self._last.rules.values() for key in keys if hides(key))
        if not ever.isdisjoint(self._rules.all):
            return True
        was_unlisted = bool(self._last.hidden) or any(verdicts.hidden for verdicts in self._earlier)
        return was_unlisted and any(map(allows, self._stream.rules))

    def _unproven_until_head(self) -> list[Path]:
        """The fields that are judged for the first time, are gone by the head, and may have become a hidden one there."""
        orphans = [
            path
            for path in self._fields.published
            if path in self._ids and path not in self._at_head and path not in self._fields.key
            if self._ids[path] not in self._lineage.same and self._ids[path] not in self._recalled.public
        ]
        return orphans if orphans and self._head_hides_a_field_of_unknown_origin() else []

    def _head_hides_a_field_of_unknown_origin(self) -> bool:
        """One whose rule has hidden an earlier field does not count, since the step that brings it will be judged."""
        head, traced = self._head_fields, set(self._at_head.values())
        untraced = [path for path in head.hidden if path not in traced]
        if self._last.trail is None:
            return bool(untraced)
        bound = {key for keys in self._last.rules.values() for key in keys}
        return any(hides(key) and key not in bound for path in untraced for key in head.rules[path])

    @cached_property
    def _head_fields(self) -> Fields:
        """The head as its names alone would have it."""
        return Fields(self._rules.bind_columns(self._stream.name, self._stream.rules, self._head.columns))

    # What is remembered.

    def _evidence(self) -> Evidence:
        layout, was = self._now.layout, self._stream.evidence
        earlier = self._earlier
        if not (earlier and self._keeps_the_meaning_of_ids(earlier[0])):
            earlier = (Verdicts(()), *earlier[: _REMEMBERED_VERDICTS - 1])
        newest = _with_files(_updated(earlier[0], self._fields, self._ids), layout.first_files)
        gone = [path for path in self._last.fields.hidden if path not in self._fields.rules]
        hidden = [*gone, *self._fields.hidden]
        names = {path[-1].casefold() for path in hidden}.union(was.hidden_names if was else ())
        return Evidence(
            layout.version,
            self._now.commit.created_at,
            layout.shape,
            tuple(self._ids.get(path, -1) for path in self._fields.stored_paths),
            (newest, *earlier[1:]),
            tuple(sorted(names)),
            self._spent_rules(),
            names_digest(layout),
        )

    def _spent_rules(self) -> tuple[str, ...]:
        """The entries of the allow-list that have no column, and are not waiting for one that the head has."""
        unbound = set(filter(allows, self._stream.rules)) - self._fields.all_rules
        waiting = self._head_fields.all_rules - self._in_use if unbound else set[str]()
        return tuple(sorted(unbound - waiting))

    def _keeps_the_meaning_of_ids(self, verdicts: Verdicts) -> bool:
        judged, same = {*verdicts.public, *verdicts.hidden}, self._lineage.same
        return bool(same) and all(same.get(id) == id for id in self._ids.values() if id in judged)


def _rules_by_id(verdicts: Verdicts) -> dict[int, tuple[str, ...]]:
    rules: dict[int, tuple[str, ...]] = {}
    for key, ids in verdicts.rules.items():
        for id in ids:
            rules[id] = (*rules.get(id, ()), key)
    return rules


def _updated(verdicts: Verdicts, fields: Fields, ids: Mapping[Path, int]) -> Verdicts:
    """The verdicts on these fields replace the earlier ones. Those on fields that have gone stay."""
    present = set(ids.values())
    hidden = {ids[path] for path in fields.hidden if path in ids}
    by_rule = {key: set(had) - present for key, had in verdicts.rules.items()}
    for path, id in ids.items():
        for key in filter(hides, fields.rules.get(path, ())):
            by_rule.setdefault(key, set()).add(id)
    return Verdicts(
        verdicts.files,
        tuple(sorted(present.union(verdicts.public) - hidden)),
        tuple(sorted(hidden | (set(verdicts.hidden) - present))),
        {key: tuple(sorted(had)) for key, had in sorted(by_rule.items()) if had},
    )


def _with_files(verdicts: Verdicts, files: Collection[str]) -> Verdicts:
    older = [name for name in verdicts.files if name not in files][-_REMEMBERED_FILES:]
    return replace(verdicts, files=(*older, *files))


def _with_lifted_rules(stream: Stream, head: TableAt, rules: Rules) -> Stream:
    """A rule that was removed from the settings keeps hiding a column that the table no longer has at its head.

    Removing the rule only confirms that its column is gone. It must not publish the values in older versions.
    """
    fields = Fields(stream.columns or ())
    if fields.all_rules <= rules.all.keys():
        return stream
    lasting = head.layout.ids
    kept = {
        path: _kept_rules(keys, rules, is_gone=path not in lasting) for path, keys in fields.rules.items()
    }
    # With an empty pattern, a rule binds to no other column.
    lifted = {key: "" for keys in kept.values() for key in keys if key not in rules.all}
    return replace(stream, columns=with_rules(fields.columns, kept), rules=stream.rules | lifted)


def _kept_rules(keys: Iterable[str], rules: Rules, *, is_gone: bool) -> tuple[str, ...]:
    kept: list[str] = []
    for key in keys:
        if key in rules.all:
            kept.append(key)
        elif is_gone and hides(key):
            has_lost_its_key = key.startswith("hash ") and not rules.hash_key
            kept.append(key.replace("hash", "mask", 1) if has_lost_its_key else key)
    return tuple(kept)
