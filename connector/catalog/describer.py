"""Describes one type's stream as its table and the settings would have it: selection, filter, key and columns.

It reads only schemas. Why a column is or is not published is decided by `rules`, and for a plain table by `evidence`.
"""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial

from ...feed.structs import Path
from ...store.address import address_of, is_branch
from ...store.errors import Gap, Halt, Unreachable, UsageError
from ...store.model import Commit, Partition, Pin, Snapshot, Source, Table
from ..settings.model import Settings
from ..state.checkpoint import Checkpoint, Phase, ResyncReason, Stream
from ..state.phases import Trigger, transition
from .columns import carry_rules, later_names, properties_of
from .evidence import TableAt, is_as_judged, judge
from .evolution import Occasion
from .filters import bind_filter, reads_another_column
from .newcomers import Newcomers
from .rules import WHERE, Rules
from .source_rules import SourceRules


@dataclass(frozen=True)
class TypeAt:
    """One type at one commit."""

    partition: Partition
    snapshot: Snapshot
    pin: Pin

    @property
    def commit(self) -> Commit:
        return self.snapshot.commit

    @cached_property
    def table(self) -> Table:
        return self.pin.open()

    @cached_property
    def head(self) -> "TypeAt | None":
        """None if the type has been dropped since."""
        snapshot = self.partition.snapshot(self.partition.head())
        pin = snapshot.pins.get(self.pin.type.id)
        return TypeAt(self.partition, snapshot, pin) if pin else None

    @cached_property
    def plain(self) -> TableAt | None:
        """None for a graph's type, whose properties have ids that identify them."""
        history = self.partition.field_history
        return TableAt(history, self.commit, self.table) if history else None

    def names_at_head(self) -> Mapping[Path, Path]:
        """The path there of each column and field that is known to last."""
        if self.head is None:
            return {}
        if self.partition.field_history:
            return self.partition.field_history.later_paths(self.commit, self.head.commit)
        return later_names(properties_of(self.table), properties_of(self.head.table))


class Describer:
    """Its methods raise `Gap` if a cleanup has removed the table's version."""

    def __init__(
        self, settings: Settings, source: Source, rules: Rules, checkpoint: Callable[[], Checkpoint]
    ) -> None:
        self._settings, self._rules, self._checkpoint = settings, rules, checkpoint
        self._source = source
        self._newcomers: dict[
            str | None, tuple[Source, Newcomers]
        ] = {}  # By the name of one of many sources.
        self.source_rules = SourceRules(source, rules, settings.views)
        self._columns_seen: dict[str, object] = {}

    def newcomers(self, partition: str) -> Newcomers:
        """For the folder that has this partition."""
        name, folder = address_of(partition).source, self._source.member_of(partition)
        if folder is None:
            raise Unreachable(f"The source {name} cannot be listed. Try again.")
        if name not in self._newcomers or self._newcomers[name][0] is not folder:
            self._newcomers[name] = folder, Newcomers(folder, self._rules, name)
        return self._newcomers[name][1]

    def is_unchanged(self, stream: Stream, found: TypeAt) -> bool:
        """Whether the next commit leaves the stream's description as it is."""
        type = found.pin.type
        if stream.name != type.name or type.public_id not in (None, stream.public_id):
            return False
        if stream.columns is None or stream.phase is Phase.STALE:
            return True
        if self._columns_seen.get(type.id) != found.table.columns:
            return False
        return not (_needs_evidence(stream) and found.plain) or is_as_judged(stream, found.plain, self._rules)

    def forget(self, id: str) -> None:
        self._columns_seen.pop(id, None)

    def with_selection(self, stream: Stream, found: TypeAt) -> Stream:
        """Rules are written with today's names, and must hide the same things in older versions."""
        rules, type = self._rules, found.pin.type
        if self._source.identity.table_in(stream.partition) and not is_branch(stream.partition):
            self.newcomers(stream.partition).require_inherited_rules(stream)
        head = found.head if rules.all else None
        bound = rules.bind_type(stream.rules, (head or found).pin.type.name, former=type.name)
        public_id = type.public_id or stream.public_id  # A server reveals the id only when the type changes.
        return replace(
            stream,
            name=type.name,
            public_id=public_id,
            rules=bound,
            selected=rules.selects(bound),
            ops=rules.ops,
        )

    def needs_columns(self, stream: Stream, *, in_view: bool) -> bool:
        """Those of a type that is not published are followed too while they have rules, which a rename must not shed."""
        if self._rules.excludes(stream.rules):
            return False
        return stream.selected or in_view or any(column.all_rules for column in stream.columns or ())

    def with_columns(
        self, stream: Stream, found: TypeAt, occasion: Occasion, *, in_view: bool, reopen: bool
    ) -> Stream:
        """Without `reopen`, only the rules are bound again, unless the table has to be read for a new filter."""
        stream = self.source_rules.proven(found.pin.type.id, stream, found.partition)
        if stream.columns is None or occasion is Occasion.HEAD:
            stream = self._with_inherited_rules(stream, found, occasion)
        where = self._rules.where(stream.rules) if stream.selected or in_view else None
        if not (reopen or stream.columns is None or _is_new_filter(where, stream)):
            columns = self._rules.bind_again(stream.name, stream.rules, stream.columns)
            return replace(stream, columns=columns, filters=stream.filters if where else ())
        stream = self._with_filter(stream, found, where, occasion)
        stream = self._with_rules_bound(self._with_key(stream, found.table), found)
        self._columns_seen[found.pin.type.id] = found.table.columns
        return stream

    def for_comparing(self, stream: Stream, found: TypeAt) -> Stream | None:
        """The stream with the columns of a later version. None if its topic cannot stand for that version."""
        if tuple(column.name for column in found.table.key) != stream.key:
            return None
        try:
            later = self._with_rules_bound(stream, found)
        except Gap:
            raise
        except Halt:
            return None  # A hidden column may have another name now, and must not be read.
        return later if _keeps_columns_with_rules(stream, later) else None

    def _with_inherited_rules(self, stream: Stream, found: TypeAt, occasion: Occasion) -> Stream:
        if is_branch(stream.partition):  # It has them from its trunk.
            return stream
        streams = self._checkpoint().trunk_streams
        if occasion is Occasion.HEAD and stream.selected:
            self.newcomers(stream.partition).admit(found.partition, streams)
        return self.newcomers(stream.partition).with_inherited_rules(stream, found.partition, streams)

    def _with_filter(self, stream: Stream, found: TypeAt, where: str | None, occasion: Occasion) -> Stream:
        if where is None:
            return replace(stream, filters=())
        filter = bind_filter(where, found.table, partial(_at_head, found), found.commit, stream.filters)
        if occasion is Occasion.COMMIT and found.plain:
            renamed = self._renamed_by_commit(stream, found.plain)
            if reads_another_column(stream, filter, found.table, renamed):
                stream = transition(stream, Trigger.DIFF_IMPOSSIBLE, ResyncReason.SCHEMA_CHANGE)
        return replace(stream, filters=(filter,))

    def _renamed_by_commit(self, stream: Stream, now: TableAt) -> dict[str, str]:
        offset = self._checkpoint().offsets.get(stream.partition)
        with suppress(Gap):
            if offset and stream.columns is not None:
                return _earlier_names(now.history.later_paths(offset.commit, now.commit))
        return {}

    def _with_key(self, stream: Stream, table: Table) -> Stream:
        if stream.selected and not table.key and self._settings.format.startswith("upsert"):
            raise UsageError(
                f"{stream.name} has no key, and the {self._settings.format} format tells a delete by its key "
                "alone. Set source.key to the columns that identify a row, or use `format: debezium`."
            )
        return replace(stream, key=tuple(column.name for column in table.key))

    def _with_rules_bound(self, stream: Stream, found: TypeAt) -> Stream:
        if found.plain and _needs_evidence(stream):
            head = (found.head and found.head.plain) or found.plain
            return judge(stream, found.plain, head, self._rules, last=self._unrecorded_last(stream, found))
        columns = carry_rules(stream.name, stream.columns or (), properties_of(found.table))
        at_head = found.names_at_head() if any(stream.rules.values()) else None
        return replace(stream, columns=self._rules.bind_columns(stream.name, stream.rules, columns, at_head))

    def _unrecorded_last(self, stream: Stream, found: TypeAt) -> TableAt | None:
        """The version at the offset, for a stream that has columns but no evidence: it had no rule, or is of 0.2."""
        offset = self._checkpoint().offsets.get(stream.partition)
        if stream.evidence or stream.columns is None or offset is None:
            return None
        snapshot = found.partition.snapshot(offset.commit)
        with suppress(Gap):
            for pin in snapshot.pins.values():
                return TypeAt(found.partition, snapshot, pin).plain
        return None


def _keeps_columns_with_rules(stream: Stream, later: Stream) -> bool:
    names = {column.name for column in later.columns or ()}
    return all(column.name in names for column in stream.columns or () if column.all_rules)


def _is_new_filter(where: str | None, stream: Stream) -> bool:
    return where is not None and [where] != [filter.written for filter in stream.filters]


def _needs_evidence(stream: Stream) -> bool:
    """Whether a rule is bound to the table's columns or rows, or has been."""
    if stream.evidence or any(column.all_rules for column in stream.columns or ()):
        return True
    return any(pattern or key.startswith(f"{WHERE} ") for key, pattern in stream.rules.items())


def _at_head(found: TypeAt) -> tuple[Table, Mapping[str, str]] | None:
    return (found.head.table, _earlier_names(found.names_at_head())) if found.head else None


def _earlier_names(later_paths: Mapping[Path, Path]) -> dict[str, str]:
    """The old name of each column that was renamed, by its new one."""
    return {new[0]: old[0] for old, new in later_paths.items() if len(old) == 1 and old != new}
