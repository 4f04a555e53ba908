"""The steps: poll, plan, scan, publish, checkpoint.

One commit takes the tasks below, which `commits.py` carries out. After a task that made records or ended a commit, the
sink gets a step: those records, and the checkpoint that holds once they are delivered. The Kafka sink commits both or
neither (`Publisher._commit`), so a crash at any moment leaves the topics and the checkpoint as they were after one of
the steps. BEGIN and END are records on the transaction topic. They enclose a source commit, not a Kafka transaction.

| Task                | Publishes                 | The checkpoint then has         | A restart from there          |
|---------------------|---------------------------|---------------------------------|-------------------------------|
| `BeginCommit`       | Schema changes            | An open transaction             | Reads every changed stream    |
| `ReadChanges`       | BEGIN, a batch of events  | That stream's last key          | Reads the keys after it       |
| `ReadChanges`, last | The stream's last batch   | That stream among the `done`    | Reads the other streams       |
| `EndCommit`         | END                       | The commit as the offset        | Goes on with the next commit  |

A small commit's steps all share one Kafka transaction, so a crash inside it only means that it is read again. In a
backlog, one `PublishRun` takes the place of these tasks for many small commits (`runs.py`).
"""

import logging
from collections.abc import Callable, Mapping

from ...store import clock
from ...store.errors import Unreachable
from ...store.model import Partition, Source, Type
from ..catalog.partitioning import require_same_partitioning
from ..scan.cursors import BackgroundCursors, NotReady
from ..settings.model import Settings
from ..sinks.sink import DiscardingSink, Sink
from ..state.checkpoint import Checkpoint
from ..state.commands import Commands
from ..state.state import State
from ..telemetry.metrics import Metrics
from ..turns.fair_turns import FairTurns
from ..turns.holds import Holds
from ..turns.watcher import Watcher
from . import partitions, pausing, runs
from .arrivals import Arrivals
from .branches.follower import BranchFollower
from .context import Context, batch_rows
from .history import History
from .options import Options
from .perform import perform
from .planner import plan, ready_request
from .poller import Poller
from .starting import start_commits
from .tasks import PartitionTask, PublishChunk, StoreRules, Task, Waiting

log = logging.getLogger("omnifeed")


def check_start(
    settings: Settings,
    source: Source,
    checkpoint: Checkpoint | None,
    is_filled: Callable[[str], bool] | None = None,
) -> None:
    """Refuses settings that do not fit the source. `is_filled` says whether a topic holds records."""
    metrics = Metrics(settings.connector, exported=False)
    context = Context(settings, source, checkpoint, DiscardingSink(), metrics, Options())
    if checkpoint and is_filled:
        require_same_partitioning(checkpoint.trunk_streams, context.rules, is_filled)
    if settings.start.startswith("after:") and (checkpoint is None or source.has_arrivals()):
        start_commits(context, settings.start)


class Pipeline:
    """Publishes a source's changes to a sink, one `step` at a time. `runtime/runner.py` drives it.

    After an error or a stop, its state can be ahead of what the sink has delivered, so create a new pipeline from the
    sink's checkpoint.
    """

    def __init__(
        self,
        settings: Settings,
        source: Source,
        checkpoint: Checkpoint | None,
        sink: Sink,
        metrics: Metrics,
        options: Options | None = None,
        watcher: Watcher | None = None,
        commands: Commands | None = None,
    ) -> None:
        """Raises `UsageError` for rules and views that do not fit the source. Publishes and creates nothing."""
        options = options or Options()
        has_several = bool(settings.source.branches) or not source.is_one_history()
        takes_turns = options.take_turns and has_several
        cursors = BackgroundCursors(batch_rows(settings)) if takes_turns else None
        self._context = context = Context(settings, source, checkpoint, sink, metrics, options, cursors)
        self._branches = BranchFollower(context, listens=watcher is not None)
        self._holds = Holds(
            context.sequencer,
            source,
            context.recovery.policy,
            context.forget,
            enabled=options.hold_partitions,
        )
        self._arrivals = Arrivals(context, self._holds.hold)
        self._poller = Poller(context, watcher, self._arrivals.waits)
        self._turns = FairTurns(context.sequencer, cursors) if cursors else None
        self._has_started, self._is_first_run = False, checkpoint is None
        self._commands = commands or Commands()
        self._has_runs = runs.are_possible(context)
        source.limit_whole_reads(self._is_to_be_read_whole)

    @property
    def state(self) -> State:
        return self._context.state

    @property
    def takes_turns(self) -> bool:
        """Whether it polls between the steps, so that it hears of a pause during long work."""
        return self._turns is not None

    @property
    def partitions(self) -> Mapping[str, Partition]:
        """As of the last poll."""
        return self._context.partitions

    def history(self, partition: str) -> History:
        """For the commands that look at any commit. Such a pipeline is never polled."""
        return History(self._context, partition)

    def poll(self, *, follow: bool = True) -> bool:
        """Asks the source what is new, and says whether there is work. Without `follow`, new commits are ignored."""
        context = self._context
        if not self._has_started:
            self._start()
        pauses, requests = self._commands.pauses, self._commands.requests()
        if pauses != self.state.pauses:
            self._branches.start_over(pausing.obey(context, pauses))
        started = clock.monotonic()
        context.list_partitions()
        self._arrivals.note_changes()
        for name, halt in self._poller.poll(requests, follow).items():
            self._holds.hold(name, halt)
        self._branches.poll()
        self._holds.release_missing(context.partitions)
        if self._turns:
            self._turns.polled(clock.monotonic() - started)
        self._start_sources()
        return self._plan() is not None

    def step(self) -> bool:
        """Plans one task, does it, and gives the sink its records and the new checkpoint. False if there was none.

        Partitions that take turns are polled between their turns, and commands are taken then.
        """
        sequencer = self._context.sequencer
        task = self._next_in_turn(self._turns) if self._turns else self._plan()
        if isinstance(task, Waiting):
            return True
        partition = task.partition if isinstance(task, PartitionTask) else None
        sequencer.switch_to(partition)
        if task is None:
            sequencer.write(always=True)
            return self._start_sources()
        with self._holds.guarding(partition):
            self._perform(task)
        if isinstance(task, PublishChunk) and not self._turns:
            self._hear_requests()
        return True

    def interrupt(self) -> None:
        """Makes the scans that are under way raise `Unreachable` after their next read. Any thread may call it."""
        self._holds.is_interrupted = True
        self._context.scanner.cursors.closing.set()

    def stop_shards(self) -> None:
        self._context.shards.stop()

    def flush(self) -> None:
        self._context.sequencer.sink.flush()

    def end_scans(self) -> None:
        """Frees the threads and scratch files of the scans that are under way. A later step begins them again."""
        self._context.scanner.close()

    def _start(self) -> None:
        self._has_started = True
        self._context.list_partitions()
        if self._context.options.leave_slow_behind:
            self._context.source.leave_slow_behind()
        if self._is_first_run:
            partitions.start(self._context, self._holds.hold)
        else:
            partitions.resume(self._context)

    def _start_sources(self) -> bool:
        """Whether any has a turn. One that cannot start makes way for the next."""
        while self._arrivals.start_some():
            if self.state.turns:
                return True
        return False

    def _perform(self, task: Task) -> None:
        sequencer = self._context.sequencer
        before = sequencer.checkpoint
        try:
            self._branches.perform(task, perform)
        except NotReady:
            assert sequencer.checkpoint is before, (
                f"{task} is planned again, so it must not change the checkpoint."
            )
        else:
            sequencer.write()

    def _hear_requests(self) -> None:
        """An incremental snapshot can keep its turn for hours, so a new request must not wait for the next poll."""
        known = {*self.state.checkpoint.requests, *(request.id for request in self.state.requests)}
        if any(request.id not in known for request in self._commands.requests()):
            self.poll(follow=self.state.follow)

    def _is_to_be_read_whole(self, type: Type) -> bool:
        stream = self._context.streams.get(type.id)
        if stream is None:
            return self._context.rules.selects_name(type.name)
        return stream.selected and not stream.is_settled

    def _plan(self) -> Task | None:
        context = self._context
        one_commit_each = context.options.one_commit_each
        return plan(context.state, context.scan_options, one_commit_each=one_commit_each, runs=self._has_runs)

    def _next_in_turn(self, turns: FairTurns) -> Task | Waiting | None:
        if not self.state.rules_stored:
            return StoreRules()
        if not turns.is_kept():
            if turns.is_poll_due or self._commands.pauses != self.state.pauses:
                self._poll_between_turns(turns)
            if request := ready_request(self.state):
                return request
            if not turns.pass_on():
                return None
        return Waiting() if turns.wait_for_scan() else self._plan()

    def _poll_between_turns(self, turns: FairTurns) -> None:
        under_way = self.state.turns.keys()
        try:
            self.poll(follow=self.state.follow)
        except Unreachable as error:
            # The scans under way are worth keeping. If the trouble lasts, they report it.
            log.debug("A poll between two turns failed. %s", error)
            turns.polled(0)
        turns.let_overtake(self.state.turns.keys() - under_way)
