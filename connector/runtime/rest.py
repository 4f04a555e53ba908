"""Decides when an idle runner may be polled seldom, because its watcher will tell it of the next commit.

inotify does not report what another machine writes to a network volume. So the polls never stop, and once one of them
has found a commit that was not reported, the runner rests no more.
"""

import logging
from collections.abc import Mapping

from ...store import clock
from ..settings.model import Settings
from ..state.checkpoint import Checkpoint, Offset
from ..turns.watcher import Watcher
from .runner import Runner

log = logging.getLogger("omnifeed")

_SETTLE_SECONDS = 2.0


def may_rest(settings: Settings) -> bool:
    """An interval that the user has chosen is kept. Commits to other branches are found only by polling."""
    return settings.poll_interval is None and not settings.source.branches


class Rest:
    def __init__(self, runner: Runner, watcher: Watcher) -> None:
        self._runner, self._watcher = runner, watcher
        self.is_resting = False
        self._is_trusted = True
        # As of the last poll.
        self._checkpoint: Checkpoint | None = None
        self._notices, self._pauses = 0, runner.pauses
        self._active_at = clock.monotonic()

    def polled(self) -> None:
        """To be called after each poll, before the next begins."""
        pipeline, now = self._runner.pipeline, clock.monotonic()
        checkpoint = pipeline.state.checkpoint if pipeline else None
        notices = self._watcher.count_notices()
        # What was paused catches up on commits that were reported long ago.
        has_heard = notices != self._notices or self._runner.pauses != self._pauses
        if self.is_resting and not has_heard:
            self._check_trust(checkpoint)
        if has_heard or checkpoint is not self._checkpoint or not self._is_idle():
            self._active_at = now
        self._checkpoint, self._notices, self._pauses = checkpoint, notices, self._runner.pauses
        self.is_resting = self._is_trusted and now - self._active_at >= _SETTLE_SECONDS

    def watched(self) -> None:
        """A request that has just been heard must not wait for the next poll."""
        if self.is_resting and self._runner.target.requests():
            self._watcher.wake()

    def _is_idle(self) -> bool:
        runner, pipeline = self._runner, self._runner.pipeline
        if pipeline is None or not runner.is_at_head:
            return False
        has_work = pipeline.state.turns or pipeline.state.held or runner.target.requests()
        return not has_work and self._watcher.is_watching_all

    def _check_trust(self, checkpoint: Checkpoint | None) -> None:
        before = self._checkpoint
        if before is None or checkpoint is None or checkpoint is before:
            return
        if _has_moved(before.offsets, checkpoint.offsets):
            log.info("inotify did not report a commit, so the source is polled at every poll_interval.")
            self._is_trusted = False


def _has_moved(before: Mapping[str, Offset], after: Mapping[str, Offset]) -> bool:
    """A table that is new had no watch to report it."""
    return any(before[name].commit != after[name].commit for name in before.keys() & after.keys())
