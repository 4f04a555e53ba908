"""Starts each of many sources as the `start` setting says, a few at a time.

All the partitions that a source has by then start together, as on the first run of a connector that follows it alone.
The checkpoint has nothing of a source that waits, so a restart finds it waiting too.
"""

from collections.abc import Callable, Mapping
from itertools import islice

from ...store import clock
from ...store.address import address_of
from ...store.concurrently import for_each
from ...store.errors import OmnifeedError
from ...store.model import Commit, Partition
from ..state.checkpoint import Phase
from ..state.state import Stage, Turn
from ..state.updates.turns import WorkFound
from . import partitions
from .context import Context
from .starting import start_commit

FIRST_SNAPSHOTS_AT_ONCE = 4


class Arrivals:
    def __init__(self, context: Context, hold: Callable[[str, OmnifeedError], None]) -> None:
        self._context, self._hold = context, hold
        self._listing: Mapping[str, Partition] | None = None
        self._waiting: dict[str, list[str]] = {}  # By source, its partitions.
        self._loading: dict[str, list[str]] = {}
        self._has_resumed = False

    def waits(self, partition: str) -> bool:
        return bool(self._waiting) and address_of(partition).source in self._waiting

    def note_changes(self) -> None:
        """To be called before each poll, which could give a source that has loaded its next turn."""
        self._note_listing()
        self._note_loaded()

    def start_some(self) -> bool:
        """Gives turns to as many sources as there is room for. False if none could be tried."""
        context = self._context
        self.note_changes()
        if not (self._waiting and context.state.follow):
            return False
        if not self._has_resumed:
            self._note_resumed()
        # Under `now` there is nothing to load, and a source that waited would skip what it was given meanwhile.
        room = None if context.settings.start == "now" else self._room()
        due = list(islice(filter(self._is_due, self._waiting), room))
        if not due:
            return False
        context.sequencer.switch_to(None)
        names = [name for source in due for name in self._waiting[source] if context.follows(name)]
        commits = for_each(names, self._start_commit, remote=context.source.remote)
        failed: dict[str, OmnifeedError] = {}
        with context.schemas.topics.opening_together():
            for source in due:
                self._start(source, commits, failed)
        context.sequencer.write(always=True)
        for name, error in failed.items():
            self._hold(name, error)
        return True

    def _room(self) -> int:
        """A resnapshot or a wider selection can leave more sources loading than would be started at once."""
        return max(FIRST_SNAPSHOTS_AT_ONCE - len(self._loading), 0)

    def _note_listing(self) -> None:
        context = self._context
        if context.listed is self._listing or not context.source.has_arrivals():
            return
        self._listing, self._waiting = context.listed, {}
        checkpoint, only = context.checkpoint, context.options.only_partitions
        known = {*checkpoint.offsets, *(stream.partition for stream in checkpoint.streams.values())}
        started = {address_of(name).source for name in known}
        for name in context.listed:
            source = address_of(name).source
            if source is not None and source not in started and (only is None or name in only):
                self._waiting.setdefault(source, []).append(name)

    def _note_resumed(self) -> None:
        """The snapshots that an earlier process began take up room too."""
        self._has_resumed, state = True, self._context.state
        for name in state.turns:
            source = address_of(name).source
            if source and state.checkpoint.streams_in(name, Phase.SNAPSHOT):
                self._loading.setdefault(source, []).append(name)

    def _note_loaded(self) -> None:
        context = self._context
        for source, names in list(self._loading.items()):
            if not any(name in context.state.turns for name in names):
                del self._loading[source]
                for partition in filter(None, map(context.partitions.get, names)):
                    partition.release_anchor()

    def _is_due(self, source: str) -> bool:
        state, names = self._context.state, self._waiting[source]
        if any(map(state.pauses.covers, names)):
            return False
        holds = filter(None, map(state.held.get, names))
        return all(hold.retry_at <= clock.monotonic() for hold in holds)

    def _start_commit(self, name: str) -> Commit | OmnifeedError:
        try:
            return start_commit(self._context.settings.start, self._context.partitions[name])
        except OmnifeedError as error:
            return error

    def _start(
        self, source: str, commits: Mapping[str, Commit | OmnifeedError], failed: dict[str, OmnifeedError]
    ) -> None:
        context, names = self._context, self._waiting[source]
        own = {name: commits[name] for name in names if name in commits}
        if obstacles := self._obstacles(names[0], own):
            failed |= obstacles
            return
        partitions.start_together(context, names, own, failed.__setitem__)
        del self._waiting[source]
        self._loading[source] = names
        context.apply(*(WorkFound(Turn(name, Stage.BACKLOG)) for name in own if name not in failed))

    def _obstacles(
        self, first: str, commits: Mapping[str, Commit | OmnifeedError]
    ) -> dict[str, OmnifeedError]:
        """What keeps the whole source waiting, by partition."""
        context = self._context
        errors = {name: error for name, error in commits.items() if isinstance(error, OmnifeedError)}
        if errors and len(errors) == len(commits):
            return errors
        if context.settings.start == "now":  # Its place is noted even if the rules then hold it.
            return {}
        try:
            context.schemas.admit(first)
        except OmnifeedError as error:
            return dict.fromkeys(commits, error)
        return {}
