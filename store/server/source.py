"""A graph behind a server, as a source."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import pyarrow as pa
from cachetools import LRUCache

from ..errors import Gap, NotServed, Unreachable
from ..login import Login
from ..model import MAIN, Commit, CommitLike, Kind, OpenBranch, Partition, Pin, ServedTable, Snapshot, Type
from ..retry import retry_while_none
from .baseline import Baseline, Download
from .branch_list import ServerBranchList
from .changes import ChangeFeed, CommitChanges, Refusal
from .history import ServerHistory
from .http import Client, RequestRejected
from .replies import TypeRef
from .schema_at_commit import SchemaAtCommit, SchemaEvolution, initial_schema, refused, schema_unknown
from .schema_history import SchemaHistory, ServedSchema
from .type_ids import TypeIds
from .type_schema import SchemaEvidence, TypeSchema, restore
from .values import SchemaMismatch, batch_rows, to_table

#: A baseline holds the whole graph on the scratch disk, so it is discarded after this long without a read.
BASELINE_SECONDS = 900.0
_BASELINE_RETRY_WAITS = (0, 0)
_CACHED_SCHEMAS = 256


@dataclass(frozen=True)
class _Anchor:
    """A downloaded baseline, with the schema at its commit. Whole tables can be read only at that commit."""

    served: ServedSchema
    baseline: Baseline
    only: frozenset[str] | None = None  # The ids of the types that were asked for. None means all.

    def rows_of(self, type_id: str) -> Baseline | None:
        return self.baseline if self.only is None or type_id in self.only else None


class Server(Partition):
    route = "server"
    remote = True

    def __init__(
        self,
        root: str | Client,
        name: str,
        branch: str = MAIN,
        *,
        token: str | Login[str | None] | None = None,
        ca_file: str | None = None,
        timeout: float = 30.0,
        needs_type_ids: bool = False,
    ) -> None:
        """Set `needs_type_ids` if snapshot records show `Type.public_id`. `TypeIds.look_for` explains the risk."""
        self.name, self._needs_type_ids = name, needs_type_ids
        self._client = root if isinstance(root, Client) else Client(root, token, ca_file, timeout)
        self._on_branch = partial(Server, root, name, token=token, ca_file=ca_file, timeout=timeout)
        self._history = ServerHistory(self._client, name, branch)
        self._client.opened = True
        self.identity = self._history.identity
        # The history has a lock of its own, so that a poll never waits for a download.
        self._lock = threading.RLock()
        self._schema_history = SchemaHistory(self._client, self._history)
        self._feed = ChangeFeed(self._client, self._history)
        self._schemas_by_commit = LRUCache[str, SchemaAtCommit](_CACHED_SCHEMAS)
        self._block: tuple[Commit, CommitChanges | Refusal] | None = None
        self._anchor: _Anchor | None = None
        self._is_needed: Callable[[Type], bool] = _every_type
        self._type_ids = TypeIds(self._history)
        self._saved: dict[str, Any] = {}

    def head(self) -> Commit:
        return self._history.head()

    def commits(self, after: CommitLike | None = None) -> Sequence[Commit]:
        after = None if after is None else self.resolve(after)
        anchor = self._anchor
        if anchor and time.monotonic() - anchor.baseline.used_at > BASELINE_SECONDS:
            self._anchor = None
        if after and after.bookmark and not self._type_ids.known:
            self._type_ids.restore(after.bookmark.get("ids"))
        following = self._history.commits(after)
        if after and not following:
            self._block = None  # Or each of many idle graphs would hold the changes of its last commit.
        return following

    def gap_in(self, pins: Iterable[Pin | None]) -> Gap | None:
        """Only a read can tell."""
        return None

    def readable_from(self, commit: Commit) -> Iterator[Commit]:
        yield self._anchor_for(_every_type)

    def snapshot_orders(self) -> tuple[str, ...]:
        return ("key",)

    def count_rows(self, pin: Pin) -> int | None:
        return pin.rows

    def can_read_ahead(self) -> bool:
        return False

    def branches(self) -> dict[str, Commit]:
        return self._history.branch_heads()

    def word_for_tables(self) -> str:
        return "types"

    def obstacle_to_joins(self) -> str | None:
        return "behind a server"

    def can_rename_types(self) -> bool:
        return True

    def can_compare_any_commits(self) -> bool:
        return False

    def only_readable_commit(self) -> Commit | None:
        return self.anchor()

    def knows_all_type_ids(self) -> bool:
        return False

    def limit_whole_reads(self, is_needed: Callable[[Type], bool]) -> None:
        self._is_needed = is_needed

    def branch_list(self) -> ServerBranchList:
        return ServerBranchList(self._client, self._history, self._open_branch)

    def _open_branch(self, name: str) -> OpenBranch:
        server = self._on_branch(name)
        fork = server.fork()
        return OpenBranch(server.identity.witness or fork.id, server, fork, fork.branch)

    def fork(self) -> Commit:
        """For a branch other than main, the commit that it was made from."""
        return self._history.fork()

    def anchor(self) -> Commit:
        return self._anchor_for(self._is_needed)

    def release_anchor(self) -> None:
        self._anchor = None

    def _anchor_for(self, is_needed: Callable[[Type], bool]) -> Commit:
        with self._lock:
            head, anchor = self.head(), self._anchor
            if anchor is None or anchor.served.at != head.id or _lacks_a_type(anchor, is_needed):
                anchor = self._anchor = None  # The old one's disk space is needed for the new.
                anchor = self._anchor = self._download(is_needed)
            anchor.baseline.used_at = time.monotonic()
            return self._history.commit(anchor.served.at)

    def snapshot(self, commit: CommitLike) -> Snapshot:
        """Returns the snapshot, and saves its types in the commit's bookmark, since the server forgets old
        schemas.
        """
        commit = self.resolve(commit)
        with self._lock:
            at_commit, anchor = self._schema_at(commit), self._anchor
            rows_of: Callable[[str], Baseline | None] = _nothing
            if anchor and self._history.index_of(commit.id) <= self._history.index_of(anchor.served.at):
                anchor.baseline.used_at = time.monotonic()  # The reader will need the baseline soon.
            if anchor and anchor.served.at == commit.id:
                rows_of = anchor.rows_of
                self._adopt(at_commit, commit, anchor.served)
            pins = [
                self._pin(commit, at_commit, schema, rows_of(schema.id))
                for schema in at_commit.schemas.values()
            ]
            pins.sort(key=lambda pin: (pin.type.kind is Kind.EDGE, pin.type.public_id or pin.type.id))
            return Snapshot(self._with_bookmark(commit, at_commit, pins), {pin.type.id: pin for pin in pins})

    def _adopt(self, at_commit: SchemaAtCommit, commit: Commit, served: ServedSchema) -> None:
        SchemaEvolution(at_commit, commit, self._schema_history).adopt(served)
        if self._needs_type_ids:
            self._type_ids.look_for([s for s in at_commit.schemas.values() if not s.public_id])

    def _with_bookmark(self, commit: Commit, at_commit: SchemaAtCommit, pins: list[Pin]) -> Commit:
        saved = {
            "types": [at_commit.schemas[pin.type.id].saved for pin in pins],
            "ids": {pin.type.id: pin.type.public_id for pin in pins},
        }
        if saved != self._saved:  # Equal values share one copy, which saves memory in a long history.
            self._saved = saved
        bookmark = {} if commit.bookmark is None else commit.bookmark
        bookmark.update(self._saved)
        return commit if bookmark is commit.bookmark else replace(commit, bookmark=bookmark)

    def _schema_at(self, commit: Commit) -> SchemaAtCommit:
        parent = self._schemas_by_commit.get(commit.parent_id or "")
        at_commit = self._schemas_by_commit.get(commit.id)
        bookmark = commit.bookmark or {}
        if parent and not (at_commit and at_commit.follows(parent)):
            at_commit = self._schema_from_parent(commit, parent)
        elif "types" in bookmark and (at_commit is None or at_commit.assumed):
            at_commit = self._schema_from_bookmark(commit, bookmark, at_commit)
        elif at_commit is None:
            at_commit = self._schema_from_server(commit)
        self._schemas_by_commit[commit.id] = at_commit
        return at_commit

    def _schema_from_parent(self, commit: Commit, parent: SchemaAtCommit) -> SchemaAtCommit:
        evolution = SchemaEvolution(parent.child(), commit, self._schema_history)
        evolution.apply(self._changes_of(commit))
        served = self._schema_history.served or self._schema_history.observe()
        if served.at == commit.id:
            evolution.adopt(served)
        return evolution.at_commit

    def _schema_from_bookmark(
        self, commit: Commit, bookmark: dict[str, Any], assumed: SchemaAtCommit | None
    ) -> SchemaAtCommit:
        """Keeps the `assumed` schema if the bookmark bears it out."""
        saved = restore(bookmark["types"])
        self._type_ids.restore(bookmark.get("ids"))
        if assumed is not None and assumed.schemas == saved:
            return assumed
        return initial_schema(commit, saved, self._schema_history)

    def _schema_from_server(self, commit: Commit) -> SchemaAtCommit:
        at_commit = initial_schema(commit, None, self._schema_history)
        served = self._schema_history.since(commit)
        if commit.parent_id is None:
            self._type_ids.look_for(served.schemas.values())
        return at_commit

    def _changes_of(self, commit: Commit) -> CommitChanges | Refusal:
        block = self._block  # A poll may drop it at any moment.
        if block is None or block[0].id != commit.id:
            backwards = block is not None and commit.version < block[0].version
            self._block = block = None
            self._block = block = commit, self._feed.block(commit, alone=backwards)
        return block[1]

    def _download_baseline(self, only: Sequence[TypeSchema]) -> Download:
        body: dict[str, Any] = {} if self.identity.branch == MAIN else {"branch": self.identity.branch}
        if only:
            body["type"] = sorted({schema.name for schema in only})
        try:
            return self._client.download("changes/baseline", body, Download)
        except RequestRejected as error:
            raise self._history.explain(error) from None

    def _download(self, is_needed: Callable[[Type], bool]) -> _Anchor:
        anchor = retry_while_none(partial(self._try_download, is_needed), _BASELINE_RETRY_WAITS)
        if anchor is None:
            raise Unreachable(
                f"The schema of {self.name} changed during every baseline download. "
                "Try again when the schema changes are finished."
            )
        return anchor

    def _try_download(self, is_needed: Callable[[Type], bool]) -> _Anchor | None:
        """Downloads a baseline. Returns None if the schema changed meanwhile, so that its columns are in doubt."""
        schemas = self._schema_history.observe().schemas
        only = self._to_ask_for(list(schemas.values()), is_needed)
        try:
            baseline = Baseline(schemas.values(), self._download_baseline(only))
        except SchemaMismatch:
            if self._schema_history.observe().schemas == schemas:
                raise
            return None
        if self._schema_history.observe().schemas != schemas:
            return None
        served = ServedSchema(baseline.end.commit, schemas)
        if not only:
            self._feed.resume_from(baseline.end.commit, baseline.end.cursor)
            return _Anchor(served, baseline)
        if not self._feed.can_start_after(served.at):  # The head has moved on meanwhile.
            return self._try_download(_every_type)
        return _Anchor(served, baseline, frozenset(schema.id for schema in only))

    def _to_ask_for(self, schemas: list[TypeSchema], is_needed: Callable[[Type], bool]) -> list[TypeSchema]:
        """An empty list means all.

        A baseline's cursor is bound to its filter, so only a whole one can lead past a commit that is refused.
        """
        needed = [schema for schema in schemas if is_needed(schema.type)]
        is_a_part = 0 < len(needed) < len(schemas)
        return needed if is_a_part and self._feed.can_start_after(self.head().id) else []

    def _pin(
        self, commit: Commit, at_commit: SchemaAtCommit, schema: TypeSchema, baseline: Baseline | None
    ) -> Pin:
        state = at_commit.states[schema.id]
        rows = (baseline.rows[schema.id] or None) if baseline else None
        unserved = partial(_no_rows, schema, commit, known_empty=state is None)
        scan = partial(baseline.scan, schema.id) if baseline else unserved
        changes = partial(self._read_changes, commit, schema)
        type = schema.type
        if type.public_id is None and (found := self._type_ids.known.get(schema.id)):
            type = replace(type, public_id=found)
        table = partial(_Table, type, schema, commit, rows, changes, scan)
        return Pin(type, (state, schema.properties), rows, table)

    def _read_changes(self, commit: Commit, schema: TypeSchema) -> Iterator[tuple[pa.Table, pa.Table]]:
        if commit.parent_id is None:
            return
        with self._lock:
            at_commit = self._schemas_by_commit.get(commit.id)
            if at_commit is None or at_commit.parent is None:
                self._schema_at(self._history.commit(commit.parent_id))
                at_commit = self._schema_at(commit)
            if refusal := at_commit.refusals.get(schema.id):
                raise refusal()
            if (label := at_commit.labels.get(schema.id)) is None:
                return
            block = self._changes_of(commit)
        if isinstance(block, Refusal):
            raise refused(commit, block)
        if block.touched.get(label) != schema.names:
            raise schema_unknown(commit, schema.name)
        try:
            yield from _images(block, label, schema)
        except SchemaMismatch:
            if schema.evidence is SchemaEvidence.SCHEMA:
                raise
            raise schema_unknown(commit, schema.name) from None


def _every_type(type: Type) -> bool:
    return True


def _nothing(type_id: str) -> None:
    return None


def _lacks_a_type(anchor: _Anchor, is_needed: Callable[[Type], bool]) -> bool:
    schemas = anchor.served.schemas.values()
    return any(is_needed(schema.type) and not anchor.rows_of(schema.id) for schema in schemas)


def _images(block: CommitChanges, label: TypeRef, schema: TypeSchema) -> Iterator[tuple[pa.Table, pa.Table]]:
    """The before and after images of one type's changes, a batch at a time."""
    most = batch_rows(schema)
    for page in block.read(label):
        for start in range(0, len(page), most):
            before, after = zip(*page[start : start + most], strict=True)
            yield to_table(schema, before), to_table(schema, after)


class _Table(ServedTable):
    def __init__(
        self,
        type: Type,
        schema: TypeSchema,
        commit: Commit,
        rows: int | None,
        changes: Callable[[], Iterator[tuple[pa.Table, pa.Table]]],
        scan: Callable[[], Iterator[pa.Table]],
    ) -> None:
        self.type, self.columns, self.key, self.rows = type, schema.columns, schema.columns[:1], rows
        self.label = f"{schema.name} at commit {commit.id}"
        self._changes, self._scan = changes, scan

    def changes(self) -> Iterator[tuple[pa.Table, pa.Table]]:
        return self._changes()

    def scan(self) -> Iterator[pa.Table]:
        return self._scan()


def _no_rows(schema: TypeSchema, commit: Commit, known_empty: bool) -> Iterator[pa.Table]:
    if not known_empty:
        raise NotServed(
            f"A server gives whole tables only at its latest commit, so it cannot give {schema.name} at "
            f"commit {commit.id}. Use the path of the graph's files as the source."
        )
    return iter(())
