"""What to read of a stream, as small frozen values that can be pickled."""

from collections.abc import Sequence
from dataclasses import dataclass

from ...feed.emit import CHANGE_OPS, Op, ScanOptions
from ...feed.structs import Path
from ...feed.views.reading import AnyView
from ...store.model import Commit, Role
from ..catalog.rules import masks_key
from ..catalog.views import plan_of
from ..state.checkpoint import FINISHED_ROW, Filter, Property, Redaction, Stream, condition, redactions_of
from ..state.frozen import replace
from .partition_keys import PartitionKeys


@dataclass(frozen=True)
class Side:
    """One side of a read: a commit, and what is published of the stream's columns there."""

    commit: Commit
    redactions: dict[Path, Redaction]
    view: AnyView | None
    hide_key: bool = False  # Whether error messages must leave out the key.


@dataclass(frozen=True)
class Read:
    """Reads the next batch of a stream's changes between two versions. If `before` is None, it reads the rows at `after`.

    It holds all that a scan needs besides the source, so any process can run it.
    """

    partition: str
    stream: str
    before: Side | None
    after: Side
    options: ScanOptions
    keys_only: bool = False
    dropped: bool = False  # The table is gone, so it has no rows.
    changes_key: bool = False  # No row can match one of the other version, so only the deletes are read.
    keyless: bool = False  # On one side at least, the table has no key.
    partition_keys: PartitionKeys | None = None


def read_changes(id: str, stream: Stream, before: Commit, after: Commit, options: ScanOptions) -> Read:
    old = _side(before, stream, stream.former_columns or stream.columns, stream.filters_before)
    keyless = not (
        stream.key and any(c.role is Role.KEY for c in stream.former_columns or stream.columns or ())
    )
    new = _side(after, stream, stream.columns, stream.filters)
    return Read(
        stream.partition,
        id,
        old,
        new,
        scan_options(stream, options),
        changes_key=stream.changes_key,
        keyless=keyless,
        partition_keys=_partition_keys(stream),
    )


def read_rows(
    id: str, stream: Stream, commit: Commit, options: ScanOptions, *, keys_only: bool = False
) -> Read:
    in_key = {path[0] for path in stream.partitioning.columns} if stream.partitioning else ()
    columns = stream.columns
    if keys_only and condition(stream.filters, FINISHED_ROW) is None:
        columns = [column for column in columns or () if column.name in in_key]
    version = _side(commit, stream, columns, stream.filters)
    return Read(
        stream.partition,
        id,
        None,
        version,
        scan_options(stream, options),
        keys_only,
        stream.dropped,
        keyless=not stream.key,
        partition_keys=_partition_keys(stream),
    )


def read_snapshot(id: str, stream: Stream, commit: Commit, options: ScanOptions) -> Read:
    order = stream.progress.order if stream.progress else "key"
    return read_rows(id, stream, commit, replace(options, snapshot_order=order))


def scan_options(stream: Stream, options: ScanOptions) -> ScanOptions:
    filtered = FINISHED_ROW if stream.path else 0  # The filters of a view's inputs are in its plan.
    return replace(
        options,
        ops=CHANGE_OPS if _partition_keys(stream) else _ops(stream),
        hidden_before=_excluded(stream.former_columns or stream.columns),
        hidden_after=_excluded(stream.columns),
        ignored_before=_excluded_fields(stream.former_columns or stream.columns),
        ignored_after=_excluded_fields(stream.columns),
        after_key=stream.resume_key,
        keep_bad_keys=options.keep_bad_keys and not stream.path,
        where_before=condition(stream.filters_before, filtered),
        where_after=condition(stream.filters, filtered),
    )


def _ops(stream: Stream) -> frozenset[Op]:
    return CHANGE_OPS if stream.path else frozenset(Op[op.upper()] for op in stream.ops)


def _partition_keys(stream: Stream) -> PartitionKeys | None:
    columns = stream.partitioning.columns if stream.partitioning else ()
    added = tuple(path for path in columns if ".".join(path) not in stream.key)
    return PartitionKeys(added, _ops(stream)) if added else None


def _side(
    commit: Commit, stream: Stream, columns: Sequence[Property] | None, filters: Sequence[Filter]
) -> Side:
    view = plan_of(stream.name, stream.path, tuple(columns or ()), tuple(filters)) if stream.path else None
    return Side(commit, redactions_of(columns), view, masks_key(stream))


def _excluded_fields(columns: Sequence[Property] | None) -> frozenset[Path]:
    return frozenset(
        (c.name, *field.path)
        for c in columns or ()
        for field in c.fields
        if field.redaction is Redaction.EXCLUDE
    )


def _excluded(columns: Sequence[Property] | None) -> frozenset[str]:
    return frozenset(column.name for column in columns or () if column.redaction is Redaction.EXCLUDE)
