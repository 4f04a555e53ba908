"""Replays a connector's topics up to its checkpoint, and compares them with the source at that commit."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import partial

from ...feed.emit import ScanOptions
from ...feed.snapshots import changed_types
from ...feed.sort.keys import HIDDEN_KEY
from ...store.errors import Gap, Halt, Unreachable
from ...store.model import Partition, Source
from ...store.remedies import Advice
from ..catalog.default_keys import keep_keys
from ..catalog.rules import Rules, masks_key
from ..formats import dead_letters
from ..formats.format import Serializer
from ..formats.refusals import Limit
from ..formats.registry_access import RegistryAccess
from ..pipeline.identity import check_comparable, check_comparable_key
from ..resync.comparison import Comparisons
from ..resync.difference import Difference
from ..resync.shares import KeptShares
from ..scan.scanner import Scanner
from ..settings.model import Settings
from ..sinks.encoding import Encoder
from ..sinks.kafka.checkpoints import require_checkpoint
from ..sinks.kafka.errors import KafkaUnreachable
from ..sinks.kafka.topics import Ends, Topics
from ..sinks.kafka.waiting import eventually
from ..sinks.topic_store import StoredRecord
from ..state.checkpoint import ALL_OPS, Checkpoint, Phase, Stream, Topic
from ..telemetry.metrics import Metrics
from ..workers.pool import Workers

_EXAMPLES = 5
_QUIET_SECONDS = 5.0


@dataclass
class Finding:
    """One stream's result. `skipped` says why it was not compared; a `partial` one may lack rows.

    A `replaced` topic is not the one that the connector filled: it was deleted, or given more partitions.
    """

    topic: str
    type: str
    stream: str
    rows: int = 0
    missing: int = 0
    extra: int = 0
    differing: int = 0
    dead_lettered: int = 0  # Rows that cannot be published, and have a dead letter.
    partial: bool = False
    skipped: str | None = None
    replaced: bool = False
    examples: list[dict[str, object]] = field(default_factory=list)

    @property
    def agrees(self) -> bool:
        return not (self.missing or self.extra or self.differing)


class Verifier:
    """Uses the rules in the checkpoint, so it needs only the source, its key, the hash key and the registry."""

    def __init__(
        self,
        settings: Settings,
        source: Source,
        topics: Topics,
        workers: Workers | None = None,
        only: frozenset[str] | None = None,
    ) -> None:
        """`only` limits it to these partitions."""
        self._only = only
        self._settings, self._source, self._topics = settings, source, topics
        # It is asked for once, since a server downloads its tables again whenever its head has moved.
        self._anchor = source.only_readable_commit()
        self.checkpoint = checkpoint = self._quiet_checkpoint()
        check_comparable(checkpoint, settings, source)
        keep_keys(source, checkpoint)
        rules = Rules(settings, checkpoint.rules)
        selected = {id: stream for id, stream in checkpoint.trunk_streams.items() if stream.selected}
        self._streams = {id: s for id, s in selected.items() if only is None or s.partition in only}
        metrics, letters = Metrics(settings.connector), topics.own(dead_letters.TOPIC)
        as_published = settings.model_copy(update={"format": checkpoint.format})
        self._encoder = Encoder(as_published, metrics, self._limit, RegistryAccess.READ, workers)
        self._scanner = Scanner(rules.hash_key, metrics, source.partitions())
        self._options = ScanOptions(
            strategy=settings.strategy,
            # A topic that an earlier release filled may hold any one of a repeated key's rows.
            on_duplicate_key="keep_all"
            if settings.on_duplicate_key == "keep_one"
            else settings.on_duplicate_key,
            keep_bad_keys=settings.on_bad_row == "dead_letter" or letters in topics.describe([letters])(),
        )
        self._found: dict[str, Topic] = {}
        #: Why tables of a folder could not be compared. The other tables still are.
        self.halts: list[Halt] = []
        self._running = metrics.comparisons

    def findings(self) -> Iterator[Finding]:
        checkpoint = self.checkpoint
        names = [
            self._topics.own("schema"),
            self._topics.own(dead_letters.TOPIC),
            *(s.topic.name for s in self._streams.values() if s.topic),
        ]
        found = self._found = self._topics.describe(names)()
        ends = self._settled_ends(found)
        # Whatever the connector has added since the checkpoint was read has a seq in this range.
        later = range(checkpoint.seq + 1, require_checkpoint(self._topics, settled=True).seq + 1)

        def read_back(topic: str) -> Iterator[Iterable[StoredRecord]]:
            return self._topics.replay(topic, ends.get(topic, {}))

        with closing(KeptShares(read_back, self._encoder.format.serializer)) as shares:
            parts = self._encoder, self._scanner, self._options, self._running, shares
            yield from self._each_finding(Comparisons(self._settings.connector, read_back, *parts), later)

    def _each_finding(self, comparisons: Comparisons, later: range) -> Iterator[Finding]:
        for id, stream in sorted(self._streams.items(), key=lambda item: _in_order(item[1])):
            assert stream.topic
            finding = Finding(stream.topic.name, stream.name, id, partial=stream.partial)
            now = self._found.get(stream.topic.name)
            finding.replaced = now is None or stream.topic not in (now, replace(now, id=None))
            try:
                self._compare(id, stream, comparisons, later, finding)
            except Halt as halt:
                failure = _at_checkpoint(stream, halt)
                if not self._source.fails_alone(stream.partition):
                    raise failure from halt.__cause__
                self.halts.append(failure)
                why = f"its table cannot be read ({halt.reason})"
                finding = Finding(finding.topic, finding.type, id, skipped=why)
            except Unreachable as error:
                if not self._source.is_partial_outage(error):
                    raise
                finding = Finding(finding.topic, finding.type, id, skipped=error.statement.rstrip("."))
            yield finding

    def work(self) -> list[tuple[str, int, int]]:
        return self._running.bars()

    def _compare(
        self, id: str, stream: Stream, comparisons: Comparisons, later: range, finding: Finding
    ) -> None:
        checkpoint, partition = self.checkpoint, self._scanner.partitions.get(stream.partition)
        if partition is None:
            trouble = self._source.trouble_with(stream.partition)
            finding.skipped = trouble.statement.rstrip(".") if trouble else "its table has been dropped"
            return
        if skipped := self._unfinished(id, stream, partition):
            finding.skipped = skipped
            return
        commit = checkpoint.offsets[stream.partition].commit
        pin = partition.snapshot(commit).pins.get(id)
        if pin and partition.is_keyed_by_settings():
            check_comparable_key(stream, pin.open())
        comparison = comparisons.of(id, stream, checkpoint.streams, commit, later=later)
        comparer = comparison.comparer
        for difference in comparison.differences():
            _count(finding, difference, stream, self._encoder.format.serializer)
        finding.rows, finding.dead_lettered = comparer.rows, comparer.dead_lettered

    def _limit(self, topic: str) -> Limit | None:
        return self._topics.limit(topic) if topic in self._found else None

    def _unfinished(self, id: str, stream: Stream, partition: Partition) -> str | None:
        """Why the topic is not at the checkpoint's commit, if it is not."""
        offset = self.checkpoint.offsets[stream.partition]
        if stream.phase is not Phase.LIVE:
            return f"a {'snapshot' if stream.phase is Phase.SNAPSHOT else 'reconciling'} is unfinished"
        readable = self._anchor or partition.only_readable_commit()
        if readable not in (None, offset.commit):
            return "its server gives whole tables only at its head, and the checkpoint is not there"
        if stream.incremental:
            return "an incremental snapshot is unfinished"
        if commit := offset.open_commit:
            read = {id, *(stream.path.types if stream.path else ())}
            if any(
                type.id in read
                for type in changed_types(partition.snapshot(offset.commit), partition.snapshot(commit))
            ):
                return f"commit {commit.id} is unfinished"
        return None

    def _quiet_checkpoint(self) -> Checkpoint:
        """Waits briefly for a checkpoint without unfinished work.

        For a server it must be at the head, the only commit whose rows can be read.
        """
        anchor = self._anchor

        def is_readable(checkpoint: Checkpoint) -> bool:
            return anchor is None or anchor in [offset.commit for offset in checkpoint.trunk_offsets.values()]

        checkpoint = eventually(
            lambda: require_checkpoint(self._topics),
            _QUIET_SECONDS,
            pause=0.1,
            accept=lambda c: is_readable(c) and not self._has_work_left(c),
        )
        if not is_readable(checkpoint):
            raise Unreachable(
                "A server gives whole tables only at its head, and the checkpoint is not there. "
                "Try again when the connector has caught up and the graph is quiet."
            )
        return checkpoint

    def _has_work_left(self, checkpoint: Checkpoint) -> bool:
        return any(map(checkpoint.is_unfinished, self._only)) if self._only else checkpoint.unfinished

    def _settled_ends(self, found: dict[str, Topic]) -> dict[str, Ends]:
        """Every topic's end, once the transactions that were open at that moment have ended."""
        ends = {name: self._topics.ends(topic) for name, topic in found.items()}

        def is_settled(topic: Topic) -> bool:
            return all(
                stable >= ends[topic.name][at] for at, stable in self._topics.ends(topic, stable=True).items()
            )

        for name, topic in found.items():
            if not eventually(partial(is_settled, topic), self._topics.patience, pause=0.05):
                raise KafkaUnreachable(f"A transaction stays open on {name}. Try again when it has expired.")
        return ends


def _in_order(stream: Stream) -> tuple[str, str, str]:
    """The streams of a shared topic follow one another, so that it is read once."""
    shared = stream.topic.name if stream.topic and stream.key_prefix else ""
    return shared, stream.kind, stream.name


def _at_checkpoint(stream: Stream, halt: Halt) -> Halt:
    if not isinstance(halt, Gap):
        return halt
    catch_up = Advice(
        "Let the connector catch up first; that may take `on_gap: diff` or `on_gap: resnapshot`."
    )
    return type(halt)(f"Cannot compare {stream.name} at the checkpoint. {halt.statement}", catch_up)


def _kind_of(difference: Difference) -> str:
    if difference.held is None:
        return "missing"
    return "extra" if difference.wanted is None else "differing"


def _is_expected(kind: str, stream: Stream) -> bool:
    """Whether the stream's start, or `select.ops`, explains a difference."""
    if not stream.partial:
        return False
    if kind == "extra":
        return "delete" not in stream.ops
    return kind == "missing" or stream.ops != ALL_OPS


def _count(finding: Finding, difference: Difference, stream: Stream, serializer: Serializer) -> None:
    kind = _kind_of(difference)
    if _is_expected(kind, stream):
        return
    setattr(finding, kind, getattr(finding, kind) + 1)
    if len(finding.examples) < _EXAMPLES:
        try:
            bad_row = difference.bad_row
            key = bad_row.key if bad_row else serializer.parse_key(difference.key, finding.topic)
        except ValueError:
            key = difference.key.decode(errors="replace")
        finding.examples.append({"key": _without_masked(key, stream), "is": kind})


def _without_masked(key: object, stream: Stream) -> object:
    """An extra key may be from before `source.key` changed, and hold a column that is masked now."""
    if masks_key(stream):
        return HIDDEN_KEY
    masked = {column.name for column in stream.columns or () if column.redaction}
    return {n: HIDDEN_KEY if n in masked else v for n, v in key.items()} if isinstance(key, dict) else key
