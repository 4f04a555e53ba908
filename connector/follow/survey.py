"""Looks at a source under the settings' rules, for the commands that publish nothing."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from ...feed.emit import Emit
from ...store.errors import UsageError
from ...store.model import Commit, Snapshot, Source
from ..metrics import Metrics
from ..settings.model import Settings
from .checkpoint import Line, Phase, Stream
from .commit import publish_commit
from .destination import Destination
from .journal import Steps
from .tracker import Cause, Place
from .writer import Writer


class Survey:
    """`line` names one of the source's parts. With `only`, the other types are left unopened."""

    def __init__(
        self,
        settings: Settings,
        source: Source,
        line: str = "",
        metrics: Metrics | None = None,
        *,
        views_only: bool = False,
        only: str | None = None,
    ) -> None:
        settings = settings.model_copy(update={"on_gap": "stop", "on_schema_change": "announce"})
        metrics = metrics or Metrics(settings.connector)
        self.writer = Writer(settings, source, None, Destination(), metrics, views_only=views_only)
        self._line, self._part, self._only = line, source.parts().get(line, source), only

    def streams(self, snapshot: Snapshot) -> Mapping[str, Stream]:
        """The selected streams as they are at this snapshot, in order."""
        journal = self.writer.journal
        journal.update(streams={})
        journal.move(self._line, Line(snapshot.commit))
        ids = [id for id in snapshot.pins if self._only in (None, id)]
        self.writer.tracker.track(Place(self._line, self._part, snapshot), ids, Cause.START)
        journal.step()
        selected = self.writer.in_order(id for id, stream in journal.streams.items() if stream.selected)
        return {id: journal.streams[id] for id in selected}

    def rows(self, snapshot: Snapshot) -> Iterator[tuple[Stream, Emit]]:
        for id, stream in self.streams(snapshot).items():
            yield from ((stream, emit) for emit in self.writer.reader.rows(id, stream, snapshot))

    def between(self, old: Commit, new: Commit) -> Steps:
        """The net changes, as the steps of one commit."""
        journal = self.writer.journal
        self.streams(self._part.snapshot(old))
        journal.move(self._line, Line(old, bridge=new))
        yield from publish_commit(self.writer, self._line, self._part, new, self._only)
        if unmatched := [stream.name for stream in journal.streams.values() if stream.phase is Phase.STALE]:
            raise UsageError(
                f"The key of {unmatched[0]} is not the same at {old.id} and {new.id}, so its rows cannot be "
                "matched. Choose two commits with the same key."
            )
