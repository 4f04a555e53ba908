"""The checkpoint: all that a connector needs in order to resume. `codec` decides how it is stored."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from enum import StrEnum
from typing import Annotated, Literal

from pydantic import Field

from ...store.address import is_branch, unscoped_id
from ...store.model import Commit, Identity, Kind, Role, Type
from .branches import Branch, Merge
from .generations import Generation, Shard
from .layered import Layered
from .stream_map import StreamMap

ALL_OPS = ("insert", "update", "delete")

Count = Annotated[int, Field(ge=0, lt=1 << 63)]


class Phase(StrEnum):
    """What a stream's topic needs in order to equal its table at the partition's offset."""

    LIVE = "live"  # Nothing: it is equal, and takes the next commit's changes.
    SNAPSHOT = "snapshot"  # Every row, from `resume_key` on.
    RECONCILE = "reconcile"  # Deletes for the keys that the table no longer has, and then a snapshot. Without a key, a repair.
    REPAIR = "repair"  # Only the rows that differ.
    STALE = "stale"  # Its changes cannot be read. It skips the backlog, and is reconciled at the head.


class ResyncReason(StrEnum):
    """Why a stream's rows are published again. The events of that snapshot carry it as `source.reason`."""

    GAP = "gap"  # A cleanup removed versions that were not yet published, or the table was replaced.
    RESNAPSHOT = "resnapshot"
    REPAIR = "repair"
    RESET = "reset"
    SELECTION = "selection"  # The settings have changed.
    SCHEMA_CHANGE = "schema_change"
    VIEW = "view"  # Its definition has changed.
    BASELINE = "baseline"  # A server could give its rows, but not its changes.


class Redaction(StrEnum):
    """What is published in place of a column's values. A column under several rules gets the first that applies."""

    EXCLUDE = "exclude"
    MASK = "mask"
    HASH = "hash"
    REFERENCE = "reference"


HIDING = (Redaction.EXCLUDE, Redaction.MASK, Redaction.HASH)


@dataclass(frozen=True)
class StructField:
    """A field inside a column, which has rules or a redaction of its own. Its `path` starts below the column."""

    path: tuple[str, ...]
    rules: tuple[str, ...] = ()
    redaction: Redaction | None = None


@dataclass(frozen=True)
class Operand:
    """A property that a document's include reads: as it is `written` there, and as one version of its type has it."""

    written: str
    on_edge: bool
    name: str
    type: str
    id: str | None = None
    stable: bool = False
    exists: bool = True  # False before the property is added. Then the rest describes it as it will be.


@dataclass(frozen=True)
class Property:
    """A column of a stream. `rules` are the selection rules bound to it, which follow it through renames."""

    name: str
    type: str
    nullable: bool = True
    role: Role = Role.PROPERTY
    id: str | None = None
    stable: bool = False
    declared: str | None = None
    rules: tuple[str, ...] = ()
    redaction: Redaction | None = None
    fields: tuple[StructField, ...] = ()
    operands: tuple[Operand, ...] = ()  # Of a document's include.

    def without_ids(self) -> "Property":
        """For a source in which the ids mean something else, so that only names can be matched."""
        operands = tuple(replace(operand, id=None, stable=False) for operand in self.operands)
        return replace(self, id=None, stable=False, operands=operands)

    @property
    def all_rules(self) -> tuple[str, ...]:
        """Those of the column and of its fields."""
        return (*self.rules, *(rule for field in self.fields for rule in field.rules))

    @property
    def redactions(self) -> dict[tuple[str, ...], Redaction]:
        """Those of the column and of its fields, by the path from the row."""
        parts = (StructField((), (), self.redaction), *self.fields)
        return {(self.name, *part.path): part.redaction for part in parts if part.redaction}

    @property
    def hides(self) -> bool:
        """Whether it, or one of its fields, is excluded, masked or hashed."""
        return self.redaction in HIDING or any(field.redaction for field in self.fields)


def redactions_of(columns: Iterable[Property] | None) -> dict[tuple[str, ...], Redaction]:
    return {path: how for column in columns or () for path, how in column.redactions.items()}


@dataclass(frozen=True)
class Topic:
    name: str
    id: str | None = None
    partitions: int = 1


@dataclass(frozen=True)
class Include:
    """A field of a document, as the settings have it."""

    name: str
    path: tuple[str, ...]
    where: str | None = None
    order_by: tuple[str, ...] = ()
    limit: int | None = None
    aggregate: str | None = None


@dataclass(frozen=True)
class ViewPath:
    """A view's definition as the settings have it, and the id of the type at each of its positions.

    A path view has its path in `written`. A document has a `root`, and then the edges and nodes of each include.
    """

    written: tuple[str, ...]
    types: tuple[str, ...]
    root: str | None = None
    includes: tuple[Include, ...] = ()

    def placed_includes(self) -> Iterator[tuple[Include, range]]:
        """Each include, and the positions of its edges and nodes."""
        start = 1
        for include in self.includes:
            stop = start + 2 * len(include.path)
            yield include, range(start, stop)
            start = stop


@dataclass(frozen=True)
class Progress:
    """A stream's snapshot. It keeps the `order` in which it began, because that gives `resume_key` its meaning."""

    order: Literal["key", "storage"] = "key"
    rows: Count | None = None  # None for a view, and where the source does not count.
    published: Count = 0
    #: When the process that publishes it took it up, and how many rows were published then. They give its pace.
    resumed_ms: Count = 0
    resumed_at: Count = 0
    #: The rows before `resume_key` that workers have yet to publish. None until the snapshot has been divided.
    shards: tuple[Shard, ...] | None = None


@dataclass(frozen=True)
class Incremental:
    """What is left of a snapshot that is published between live commits. `incremental/__init__.py` explains how."""

    reason: ResyncReason | None = None
    deletes: bool = False  # The keys that only the topic has are yet to be deleted, which comes first.
    is_whole: bool = True  # False if it was asked for some of the rows only.
    where: str | None = None  # The condition that chooses those.
    last_key: bytes | None = None  # The rows up to this key are published.
    progress: Progress = Progress()


#: The `Filter.input` of a view's own filter.
FINISHED_ROW = -1


@dataclass(frozen=True)
class Filter:
    """A condition of `select.where`: as the settings have it, and in the `sql` that fits one version's columns."""

    written: str
    sql: str
    reads: tuple[str, ...] = ()  # What identifies each column that `sql` reads.
    input: int = 0  # In a view, the position of the type that it filters, or `FINISHED_ROW`.


def condition(filters: Iterable[Filter], input: int = 0) -> str | None:
    return next((filter.sql for filter in filters if filter.input == input), None)


@dataclass(frozen=True)
class Partitioning:
    """The columns, or fields of structs, that choose a topic's partitions, and the rules that named them.

    Where they hold the ids of a `node` type, a row is in the partition that its node has in `node_topic`.
    """

    columns: tuple[tuple[str, ...], ...]
    rules: tuple[str, ...] = ()
    node: str | None = None
    node_topic: str | None = None
    node_key_prefix: tuple[tuple[str, str], ...] = ()

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(map(".".join, self.columns))


@dataclass(frozen=True)
class Verdicts:
    """Which field ids were public and which hidden, for as long as a plain table gave no id another meaning."""

    files: tuple[str, ...]  # Some of the table's data files in that time, the newest last.
    public: tuple[int, ...] = ()
    hidden: tuple[int, ...] = ()
    rules: dict[str, tuple[int, ...]] = field(default_factory=dict)  # The fields that each hiding rule had.


@dataclass(frozen=True)
class Evidence:
    """What outlives the versions of a plain table that were judged. `catalog/evidence.py` explains its use."""

    version: int
    created_at: int
    shape: str  # A digest of that version's names, types, order and field ids.
    ids: tuple[
        int, ...
    ] = ()  # The id of each column and of each field inside one, in order. Empty if none was judged.
    verdicts: tuple[Verdicts, ...] = ()  # The newest first.
    hidden_names: tuple[str, ...] = ()  # Of every column and field that has been hidden, in lower case.
    spent_rules: tuple[str, ...] = ()  # The entries of the allow-list that have no column.
    names: str = ""  # A digest of its columns' names.


@dataclass(frozen=True)
class Stream:
    """What fills one topic, or its share of one: a graph's type, a plain table or a view."""

    kind: Kind
    name: str
    partition: str
    public_id: str | None = None
    selected: bool = False  # A stream that is not selected is kept, so that the rules follow its renames.
    dropped: bool = False  # A dropped stream keeps its topic for the next type of that name.
    topic: Topic | None = None
    phase: Phase = Phase.LIVE
    reason: ResyncReason | None = None  # Why it is not live.
    stale_since: str | None = None  # The last commit that it saw before a gap.
    resume_key: bytes | None = None  # The last key that the open transaction has published.
    partial: bool = False  # Its topic may lack rows, because the settings left some changes out.
    ops: tuple[Literal["insert", "update", "delete"], ...] = ALL_OPS
    # Each rule bound to it, with its pattern for columns.
    rules: dict[str, str] = field(default_factory=dict)
    key: tuple[str, ...] = ("id",)  # Empty for a table without one, whose topic is a multiset of rows.
    columns: tuple[Property, ...] | None = None  # None while its table need not be opened.
    # The columns before the open commit, if it changes them.
    former_columns: tuple[Property, ...] | None = None
    path: ViewPath | None = None
    size_limit: Count = 0  # The highest limit under which rows were published. No larger row is in the topic.
    progress: Progress | None = None  # None until its snapshot has begun.
    key_schema_id: Count | None = None  # In Avro, the id in every key, which must therefore stay the same.
    filters: tuple[Filter, ...] = ()
    former_filters: tuple[Filter, ...] = ()  # Those that go with `former_columns`.
    partitioning: Partitioning | None = None  # None leaves it to the whole key.
    evidence: Evidence | None = None  # For a plain table that a rule restricts.
    incremental: Incremental | None = None  # It advances only while the stream is live.
    #: Constant columns, as names and values, that come first in its keys. They tell streams that share a topic apart.
    key_prefix: tuple[tuple[str, str], ...] = ()
    #: In one of many sources, the hiding rules that were found to match a column of its table.
    proven_rules: tuple[str, ...] = ()

    def type(self, id: str) -> Type:
        own_id = unscoped_id(id)
        return Type(self.kind, id, self.name, self.public_id or (None if own_id == id else own_id))

    def inputs(self, id: str) -> tuple[str, ...]:
        """The types whose tables it is read from."""
        return self.path.types if self.path else (id,)

    @property
    def partition_by(self) -> tuple[str, ...]:
        return self.partitioning.names if self.partitioning else ()

    @property
    def record_key(self) -> tuple[str, ...]:
        """The table's key, and then the columns that `kafka.partition_by` adds to it."""
        return tuple(dict.fromkeys((*self.key, *self.partition_by)))

    @property
    def is_settled(self) -> bool:
        """Whether its topic needs nothing but the commits to come."""
        return self.phase is Phase.LIVE and self.incremental is None

    @property
    def is_in_chunks(self) -> bool:
        """Whether the events that it has outside commits are those of an incremental snapshot."""
        return self.phase is Phase.LIVE and self.incremental is not None

    @property
    def snapshot_reason(self) -> ResyncReason | None:
        """The reason that those events carry."""
        return self.incremental.reason if self.incremental and self.is_in_chunks else self.reason

    @property
    def is_diffing(self) -> bool:
        """Whether it is being repaired under `on_gap: diff`, so that its corrections are published as changes."""
        return self.phase is Phase.REPAIR and self.reason is ResyncReason.GAP

    @property
    def filters_before(self) -> tuple[Filter, ...]:
        """The filters for the parent of the open commit."""
        return self.filters if self.former_columns is None else self.former_filters

    @property
    def changes_key(self) -> bool:
        """Whether the open commit gives it other key columns, or key columns of other types."""
        sides = (self.former_columns or self.columns or (), self.columns or ())
        was, now = ({c.name: c.type for c in columns if c.role is Role.KEY} for columns in sides)
        return was != now

    @property
    def collection(self) -> str:
        """Its name in transaction markers."""
        return f"{self.kind}.{self.name}"


@dataclass(frozen=True)
class OpenTransaction:
    """The events between a BEGIN and an END marker: a commit, or with `commit` None a snapshot or a repair.

    It can span many Kafka transactions. BEGIN is published with the first event, so only once there are `counts`.
    """

    id: str
    commit: Commit | None
    counts: dict[str, Count] = field(default_factory=dict)
    done: tuple[str, ...] = ()  # The streams whose part of the commit is published.
    #: By collection, the positions in the transaction that were set aside for shards, and that no counted event has.
    reserved: dict[str, Count] = field(default_factory=dict)
    generation: Generation | None = None


@dataclass(frozen=True)
class Offset:
    """How far one partition of the source is published. `commit` is the last that is finished."""

    commit: Commit
    bridge: Commit | None = None  # A reset asked to go straight to this commit, by one net diff.
    recheck: bool = False  # The streams' columns may not be those at `commit`, as after a reset or a gap.
    transaction: OpenTransaction | None = None

    @property
    def open_commit(self) -> Commit | None:
        """The commit that is partly published, if there is one."""
        return self.transaction and self.transaction.commit

    @property
    def spans_a_gap(self) -> bool:
        """Whether the open commit is a net diff across versions that a cleanup removed."""
        commit = self.open_commit
        return commit is not None and self.bridge is None and commit.parent_id not in (None, self.commit.id)

    @property
    def unfinished(self) -> bool:
        return bool(self.transaction or self.bridge or self.recheck)


@dataclass(frozen=True)
class Checkpoint:
    source: Identity
    route: Literal["files", "server"]
    format: str
    seq: Count = 0  # The number of the last event.
    serial: Count = 0  # How many transaction ids were made up, where a commit's id could not serve.
    newest: int = 0  # The time of the newest commit ever published.
    replay_until: int = -1  # After a reset, commits up to this time may be repeats, and get made-up ids.
    offsets: Mapping[str, Offset] = field(default_factory=dict)
    streams: Mapping[str, Stream] = field(default_factory=dict)
    rules: dict[str, bool] = field(default_factory=dict)  # The checked rules, and whether each ignores case.
    hash_key_id: str | None = None
    requests: tuple[str, ...] = ()  # The ids of the latest requests taken from the control topic.
    location: str | None = None  # Where a table or folder was last followed. Release 0.1.0 did not store it.
    topic_template: str | None = None  # What named the data topics. Release 0.1.0 had only the default.
    follows_namespaces: bool = False  # Releases before 0.3 left out the tables of a folder's namespaces.
    branches: Mapping[str, Branch] = field(default_factory=dict)  # By partition. Each has an offset too.
    branch_seq: Count = 0  # The number of the last record of a branch's life.
    merges: tuple[Merge, ...] = ()

    def __post_init__(self) -> None:
        object.__setattr__(self, "offsets", Layered.of(self.offsets))
        object.__setattr__(self, "streams", StreamMap.indexed(self.streams))
        object.__setattr__(self, "branches", Layered.of(self.branches))

    @property
    def trunk_offsets(self) -> Mapping[str, Offset]:
        """Without those of the branches that are followed beside them."""
        if not self.branches:
            return self.offsets
        return {name: offset for name, offset in self.offsets.items() if not is_branch(name)}

    @property
    def trunk_streams(self) -> Mapping[str, Stream]:
        """Those whose topics stand for their tables. A branch's topics are only logs."""
        if not self.branches:
            return self.streams
        return StreamMap.indexed(self.streams).of_trunks()

    @property
    def has_topics_by_source(self) -> bool:
        """Whether it has many sources, and none of them shares a topic with another."""
        return self.source.is_of_many and "{source}" in (self.topic_template or "")

    @property
    def unfinished(self) -> bool:
        """Whether work is left at the offsets themselves, apart from any commits that follow them."""
        pending = not all(stream.is_settled for stream in self.streams.values())
        return pending or any(offset.unfinished for offset in self.offsets.values())

    def is_unfinished(self, partition: str) -> bool:
        offset, streams = self.offsets.get(partition), self.streams_in(partition).values()
        return bool(offset and offset.unfinished) or not all(stream.is_settled for stream in streams)

    def transaction(self, partition: str) -> OpenTransaction | None:
        offset = self.offsets.get(partition)
        return offset.transaction if offset else None

    def generation(self, partition: str) -> Generation | None:
        transaction = self.transaction(partition)
        return transaction.generation if transaction else None

    @property
    def data_topics(self) -> list[Topic]:
        topics = (stream.topic for stream in self.trunk_streams.values() if stream.selected and stream.topic)
        return list(dict.fromkeys(topics))

    def streams_in(self, partition: str, *phases: Phase) -> dict[str, Stream]:
        """A partition's streams by id: all of them, or those in one of the `phases`."""
        found = StreamMap.indexed(self.streams).in_partition(partition)
        return {id: stream for id, stream in found.items() if stream.phase in phases} if phases else found
