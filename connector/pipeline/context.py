"""The parts that the tasks work with, and how they are put together. Nothing outside this folder uses it."""

from collections.abc import Iterator, Mapping
from functools import partial

from ...feed.emit import Emit, ScanOptions
from ...store.address import address_of
from ...store.errors import Halt, Reason
from ...store.model import MAX_TABLES, Partition, Source
from ..catalog.default_keys import choose_key, keep_keys
from ..catalog.describer import Describer
from ..catalog.namespaces import limit_namespaces
from ..catalog.partitioning import require_same_partitioning
from ..catalog.rules import Rules
from ..catalog.sharing import check_sharing
from ..catalog.source_rules import check_against_source
from ..catalog.topic_names import check_template
from ..catalog.view_paths import bind_views
from ..catalog.views import require_graph_files
from ..incremental.pace import ListingPace
from ..incremental.snapshotter import Snapshotter
from ..publishing.sequencer import Sequencer
from ..resync.comparison import Comparisons
from ..resync.corrections import Corrector
from ..resync.policy import GapPolicy
from ..resync.recovery import Recovery
from ..resync.unchanged import UnchangedFinder
from ..scan.cursors import Cursors
from ..scan.reads import Read
from ..scan.scanner import Scanner
from ..settings.model import Settings
from ..sharding.coordinator import ShardCoordinator, is_to_be_divided
from ..sinks.sink import Sink
from ..state.advance import Update
from ..state.checkpoint import Checkpoint, Stream, Topic
from ..state.state import State
from ..telemetry.metrics import Metrics
from .options import Options
from .schemas import SchemaTracker


def batch_rows(settings: Settings) -> int:
    return min(ScanOptions.max_rows, settings.kafka.max_transaction_events)


class Context:
    """Making one raises `UsageError` for rules and views that do not fit the source. It publishes and creates nothing."""

    def __init__(
        self,
        settings: Settings,
        source: Source,
        checkpoint: Checkpoint | None,
        sink: Sink,
        metrics: Metrics,
        options: Options,
        cursors: Cursors | None = None,
    ) -> None:
        checkpoint = checkpoint or _first_checkpoint(settings, source)
        self.settings, self.source, self.metrics, self.options = settings, source, metrics, options
        self.sequencer = sequencer = Sequencer(settings, source.name, checkpoint, sink)
        self.rules = rules = _checked_rules(settings, source, checkpoint, options)
        if topics := sequencer.topics:
            require_same_partitioning(
                checkpoint.trunk_streams, rules, lambda name: not topics.is_empty(Topic(name))
            )
        self.listed: Mapping[str, Partition] = {}  # What the source had at the last poll.
        self.scan_options = _scan_options(settings, options)
        self.scanner = Scanner(rules.hash_key, metrics, {}, cursors, self._encoded_ahead)
        self.describer = Describer(settings, source, rules, lambda: sequencer.checkpoint)
        comparisons = self._comparisons()
        self.recovery, self.corrector = self._recovery(comparisons)
        self.snapshotter = Snapshotter(sequencer, self.scanner, comparisons, self.scan_options, metrics)
        self.listing_pace = ListingPace(remote=source.remote)
        paths = bind_views(settings, source, rules, lambda: sequencer.checkpoint, lambda: self.partitions)
        self.schemas = SchemaTracker(sequencer, rules, self.describer, self.recovery, paths, options.consumer)
        self.shards = ShardCoordinator(sequencer, self.scanner, self.recovery, metrics)

    @property
    def state(self) -> State:
        return self.sequencer.state

    @property
    def checkpoint(self) -> Checkpoint:
        return self.sequencer.state.checkpoint

    @property
    def streams(self) -> Mapping[str, Stream]:
        return self.sequencer.state.checkpoint.streams

    @property
    def partitions(self) -> Mapping[str, Partition]:
        """As of the last poll."""
        return self.scanner.partitions

    def apply(self, *updates: Update) -> None:
        self.sequencer.apply(*updates)

    def follows(self, partition: str) -> bool:
        """False for a folder's table that the rules leave out."""
        table = self.source.identity.table_in(partition)
        return table is None or self.rules.selects_name(table)

    def list_partitions(self) -> None:
        """A turn that is under way keeps its partition, even if the source no longer lists it."""
        busy = self._busy_partitions()
        self.listed = listed = self.source.partitions()
        # A listing that has not changed stays the same object, which tells the poller so at no cost.
        self.scanner.partitions = {**listed, **busy} if busy else listed
        if len(listed) > MAX_TABLES:
            self._require_few_enough()

    def read_from(self, name: str, partition: Partition) -> None:
        """For a partition that the source does not list. It is kept for as long as it has a turn."""
        self.scanner.partitions = {**self.listed, **self._busy_partitions(), name: partition}

    def forget(self, partition: str) -> None:
        """Drops what is cached of a partition, so that a retry sees what the operator has fixed."""
        self.source.forget(partition)
        self.scanner.forget(partition)
        self.snapshotter.unpin(partition)
        self.schemas.forget_admission(partition)
        for id, stream in self.checkpoint.streams_in(partition).items():
            self.describer.forget(id)
            if stream.topic and self.sequencer.topics:
                self.sequencer.topics.forget_limit(stream.topic.name)

    def _require_few_enough(self) -> None:
        """Branches do not count, since they have a limit of their own."""
        followed = list(filter(self.follows, self.listed))
        if len(followed) <= MAX_TABLES:
            return
        what, how = "tables", " with select.types"
        if any(address_of(name).source for name in followed):
            what, how = "graphs and tables", ", each with a folder or a prefix, or select fewer tables"
        raise Halt(
            Reason.LIMIT,
            f"The settings select {len(followed):,} {what} of {self.source.name}, and one connector follows at most "
            f"{MAX_TABLES:,}. Divide them among several connectors{how}.",
        )

    def _busy_partitions(self) -> dict[str, Partition]:
        return {name: self.partitions[name] for name in self.state.turns if name in self.partitions}

    def _comparisons(self) -> Comparisons | None:
        """None for a sink that cannot be read back."""
        sequencer = self.sequencer
        if not (sequencer.topics and sequencer.encoder):
            return None
        read_back = sequencer.topics.read_back
        return Comparisons(
            sequencer.connector,
            read_back,
            sequencer.encoder,
            self.scanner,
            self.scan_options,
            self.metrics.comparisons,
        )

    def _recovery(self, comparisons: Comparisons | None) -> tuple[Recovery, Corrector]:
        sequencer, finder = self.sequencer, None
        policy = GapPolicy(
            self.settings.on_gap,
            can_read_back=sequencer.topics is not None,
            consumer_may_be_ahead=self.options.consumer_may_be_ahead,
        )
        if comparisons:
            finder = UnchangedFinder(sequencer, self.scanner, self.describer, comparisons, policy)
        recovery = Recovery(sequencer, policy, finder, self.metrics)
        return recovery, Corrector(sequencer, comparisons, recovery, self.scanner)

    def _encoded_ahead(self, read: Read, batches: Iterator[Emit]) -> Iterator[Emit]:
        encoder = self.sequencer.encoder
        if encoder is None or encoder.workers is None:
            return batches
        if read.before is None and is_to_be_divided(self.state, self.streams[read.stream], read.options):
            return batches  # Only the first is published here. The shards read the others from storage.
        return encoder.ahead(batches, self.sequencer.source_info(read.stream, read.after.commit))


def _first_checkpoint(settings: Settings, source: Source) -> Checkpoint:
    return Checkpoint(
        source.identity,
        source.route,
        settings.format,
        topic_template=settings.topic_template,
        follows_namespaces=True,
    )


def _checked_rules(settings: Settings, source: Source, checkpoint: Checkpoint, options: Options) -> Rules:
    """It first tells the source which tables to list and which keys they have, since the checks open them."""
    rules = Rules(settings, checkpoint.rules, views_only=options.views_only)
    limit_namespaces(source, settings, checkpoint)
    keep_keys(source, checkpoint)
    if source.default_keys is not None:
        source.default_keys.choose = partial(choose_key, rules, required=settings.requires_key)
    require_graph_files(settings, source)
    check_against_source(rules, source, settings.views, checkpoint.trunk_streams)
    check_template(settings.topic_template, settings.connector)
    check_sharing(settings, source)
    return rules


def _scan_options(settings: Settings, options: Options) -> ScanOptions:
    return ScanOptions(
        strategy=settings.strategy,
        max_rows=batch_rows(settings),
        on_duplicate_key=settings.on_duplicate_key,
        keep_bad_keys=settings.on_bad_row == "dead_letter",
        only_key=options.only_key,
    )
