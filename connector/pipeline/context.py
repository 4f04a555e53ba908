"""What the tasks work with: the source, the sink, and the state between them."""

from collections.abc import Iterator, Mapping
from functools import partial

from ...feed.emit import Emit, ScanOptions
from ...store.errors import Halt, Reason
from ...store.model import MAX_TABLES, Partition, Source
from ..catalog.partitioning import require_same_partitioning
from ..catalog.rules import Rules
from ..catalog.topic_names import check_template
from ..catalog.validate import check_rules
from ..catalog.views import bind_paths, require_graph_files
from ..settings.model import Settings
from ..sinks.sink import Sink
from ..state.checkpoint import Checkpoint, Topic
from ..state.state import State
from ..telemetry.metrics import Metrics
from .cursors import Cursors
from .default_keys import choose_key, keep_keys
from .namespaces import limit_namespaces
from .planner import is_to_be_divided
from .scanner import Scanner
from .schemas import SchemaTracker
from .sequencer import Sequencer
from .tasks import Read


def batch_rows(settings: Settings) -> int:
    return min(ScanOptions.max_rows, settings.kafka.max_transaction_events)


class Context(Sequencer):
    """Passed to every task. `apply`, `publish` and `write` come from `Sequencer`."""

    def __init__(
        self,
        settings: Settings,
        source: Source,
        checkpoint: Checkpoint | None,
        sink: Sink,
        metrics: Metrics,
        *,
        views_only: bool = False,
        cursors: Cursors | None = None,
    ) -> None:
        checkpoint = checkpoint or Checkpoint(
            source.identity,
            source.route,
            settings.format,
            topic_template=settings.topic_template,
            follows_namespaces=True,
        )
        state = State(checkpoint, shards=settings.snapshot.shards if sink.shards else 1)
        super().__init__(settings, source.name, state, sink)
        self.source, self.metrics = source, metrics
        self.partitions: Mapping[str, Partition] = {}  # As of the last poll.
        self.only_type: str | None = None  # For a command about one type: the others are left unopened.
        self.only_partitions: frozenset[str] | None = None  # For a command about some tables of a folder.
        self.rules = Rules(settings, checkpoint.rules, views_only=views_only)
        limit_namespaces(source, settings, checkpoint)
        keep_keys(source, checkpoint)
        if source.default_keys is not None:
            source.default_keys.choose = partial(choose_key, self.rules, required=settings.requires_key)
        require_graph_files(settings, source)
        check_rules(self.rules, source, settings.views, checkpoint.streams)
        check_template(settings.topic_template, settings.connector, source)
        require_same_partitioning(checkpoint.streams, self.rules, lambda name: not sink.is_empty(Topic(name)))
        paths = bind_paths(settings, source, checkpoint.streams, self.rules)
        self.schemas = SchemaTracker(settings, self, self.rules, paths, source)
        self.scan_options = ScanOptions(
            strategy=settings.strategy,
            max_rows=batch_rows(settings),
            on_duplicate_key=settings.on_duplicate_key,
            keep_bad_keys=settings.on_bad_row == "dead_letter",
        )
        self.scanner = Scanner(
            self.rules.hash_key, metrics, cursors, self._shown_to_sink if sink.workers else None
        )

    def _shown_to_sink(self, read: Read, batches: Iterator[Emit]) -> Iterator[Emit]:
        if read.before is None and is_to_be_divided(self.state, self.streams[read.stream], read.options):
            return batches  # Only the first is published here. The shards read the others from storage.
        return self.sink.ahead(batches, self.source_info(read.stream, read.after.commit))

    def follows(self, partition: str) -> bool:
        """False for a folder's table that the rules leave out."""
        table = self.source.identity.table_in(partition)
        return table is None or self.rules.selects_name(table)

    def check_table_count(self) -> None:
        if (
            len(self.partitions) > MAX_TABLES
            and (count := sum(map(self.follows, self.partitions))) > MAX_TABLES
        ):
            raise Halt(
                Reason.LIMIT,
                f"The settings select {count:,} tables of {self.source.name}, and one connector follows at most "
                f"{MAX_TABLES:,}. Divide them among several connectors with select.types.",
            )
