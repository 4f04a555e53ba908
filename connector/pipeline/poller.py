"""Asks the source what is new. In a large folder on a disk, it looks only at the tables that may have changed."""

import time
from collections.abc import Callable, Mapping, Sequence

from ...store import clock
from ...store.address import address_of
from ...store.concurrently import Inquiry
from ...store.errors import NoSource, OmnifeedError, Replaced
from ...store.model import Partition
from ..state.checkpoint import Offset, ResyncReason
from ..state.state import Request, Stage, Turn
from ..state.updates.turns import Polled
from ..turns.quiet_tables import QuietTables
from ..turns.watcher import Watcher
from .context import Context
from .planner import turns_with_work


class Poller:
    def __init__(self, context: Context, watcher: Watcher | None, waits: Callable[[str], bool]) -> None:
        """`waits` says whether a partition's source has yet to be started."""
        self._waits = waits
        self._inquiry = Inquiry[str, tuple[Offset | None, Turn | OmnifeedError]](remote=context.source.remote)
        if context.options.leave_slow_behind and context.source.can_be_slow_in_part():
            self._inquiry.leave_slow_behind()
        self._context, self._quiet = context, QuietTables(watcher)
        self._listing: Mapping[str, Partition] | None = None
        self._unlisted: set[str] = set()
        self._pauses = context.state.pauses  # As of the last poll that ended well.

    def poll(self, requests: Sequence[Request], follow: bool) -> dict[str, OmnifeedError]:
        """Gives a turn to each partition that has work and none yet. Returns the halts that single partitions met."""
        context, started = self._context, time.perf_counter()
        self._note_listing()
        found = self._look_at_all(self._worth_a_look(), follow)
        halts = {name: halt for name, halt in found.items() if not isinstance(halt, Turn)}
        turns = turns_with_work(
            context.state, {name: turn for name, turn in found.items() if isinstance(turn, Turn)}
        )
        self._quiet.looked_at(idle=found.keys() - turns.keys() - halts.keys(), changed=turns.keys())
        context.apply(Polled(turns, tuple(filter(self._is_to_be_taken, requests)), follow))
        self._pauses = context.state.pauses
        context.metrics.polled(time.perf_counter() - started)
        if turns:
            context.metrics.start_backlog(sum(turn.commits_left for turn in context.state.turns.values()))
        return halts

    def _look_at_all(self, names: set[str], follow: bool) -> dict[str, Turn | OmnifeedError]:
        """An answer that comes late counts only if its partition has not moved since it was asked."""
        state = self._context.state
        offsets = state.checkpoint.offsets
        answers = self._inquiry.ask(
            sorted(name for name in names if not self._waits(name)),
            lambda name: (offsets.get(name), self._look_at(name, follow)),
        )
        return {
            name: found
            for name, (offset, found) in answers.items()
            if offset is offsets.get(name) and name not in state.turns
        }

    def _worth_a_look(self) -> set[str]:
        """While the source's listing stays the same, the quiet partitions cost nothing here."""
        context, state, now = self._context, self._context.state, clock.monotonic()
        dropped = [name for name in self._unlisted if name in state.checkpoint.offsets]
        names = {*self._quiet.due(), *dropped}
        for name, hold in state.held.items():
            if hold.retry_at > now:
                names.discard(name)
            elif name in context.listed:  # Its files or its topic may have been fixed, without a commit.
                names.add(name)
        if context.options.only_partitions is not None:
            names &= context.options.only_partitions
        return self._without_paused(names) - state.turns.keys()

    def _without_paused(self, names: set[str]) -> set[str]:
        """One that has just been resumed may have work without a new commit, so it gets a look."""
        context, pauses = self._context, self._context.state.pauses
        if pauses != self._pauses:
            wanted = context.options.only_partitions or context.listed
            names = names | {name for name in wanted if name in context.listed and self._pauses.covers(name)}
        return {name for name in names if not pauses.covers(name)} if pauses.places else names

    def _note_listing(self) -> None:
        listing = self._context.listed
        known, self._listing = self._listing, listing
        if known is listing or known == listing:
            return
        self._unlisted = self._context.checkpoint.trunk_offsets.keys() - listing.keys()
        self._quiet.follow(listing)

    def _is_to_be_taken(self, request: Request) -> bool:
        checkpoint, only = self._context.checkpoint, self._context.options.only_partitions
        if request.id in checkpoint.requests:
            return False
        streams = filter(None, map(checkpoint.streams.get, request.streams))
        return only is None or all(stream.partition in only for stream in streams)

    def _look_at(self, name: str, follow: bool) -> Turn | OmnifeedError:
        context = self._context
        partition, offset = context.partitions.get(name), context.checkpoint.offsets.get(name)
        source, topics = address_of(name).source, context.sequencer.topics
        if source and topics and (halt := topics.halt_of(source)):
            return halt
        if partition is None:
            return self._missing(name)
        try:
            backlog = partition.commits(offset.commit) if offset else None
        except Replaced as replaced:
            return Turn(name, Stage.REPLACED, problem=str(replaced))
        except OmnifeedError as error:
            return error
        stage = Stage.BACKLOG if context.follows(name) else Stage.EXCLUDED
        return Turn(name, stage, backlog if follow else ())

    def _missing(self, name: str) -> Turn | OmnifeedError:
        """A source that cannot be read may still have its tables. One that is empty has none, if a reset says so."""
        source, address = self._context.source, address_of(name)
        trouble, streams = source.trouble_with(name), self._context.checkpoint.streams_in(name).values()
        is_reset = any(stream.reason is ResyncReason.RESET for stream in streams)
        if trouble and not (is_reset and isinstance(trouble, NoSource)):
            return trouble
        if address.table is None or source.member_of(name) is None:
            problem = (
                f"The source {address.source} is gone. Put it back, and it goes on. "
                "Without it there are no current rows, so publishing them deletes all its keys."
            )
            return Turn(name, Stage.REPLACED, problem=problem)
        return Turn(name, Stage.REPLACED, problem=f"The table {address} was dropped.")
