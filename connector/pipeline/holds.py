"""Keeps one table's failure from stopping the others.

A folder's table that halts is set aside, and tried again.
"""

import logging
import shlex
import time
from collections.abc import Iterator
from contextlib import contextmanager

from ...store.errors import Halt, OmnifeedError, Replaced, Unreachable, UsageError
from ..state.advance import Held
from ..state.state import Hold, State
from .context import Context

log = logging.getLogger("omnifeed")

_FIRST_RETRY_SECONDS = 1.0
_LONGEST_RETRY_SECONDS = 10.0
# An attempt can read much before it fails again, and must leave time for the other tables.
_RETRYING_SHARE = 0.2


class Holds:
    def __init__(self, context: Context, *, enabled: bool) -> None:
        self._context, self._enabled = context, enabled

    @contextmanager
    def guarding(self, partition: str | None) -> Iterator[None]:
        """Around one task. If it halts, its partition goes back to what was delivered, and is held."""
        context, state = self._context, self._context.state
        try:
            yield
        except (Halt, UsageError) as error:
            if isinstance(error, Replaced) and context.settings.on_gap != "stop":
                # The table was dropped after the poll. The next poll applies `on_gap` to it.
                raise Unreachable(f"{error} Try again once it is in place.") from error
            if partition and (table := context.source.identity.table_in(partition)):
                _name_the_table(error, shlex.quote(table))
            if not (self._enabled and partition):
                raise
            context.roll_back(partition, state)  # A failure of the sink itself is raised again here.
            self.hold(partition, error)
        else:
            if partition and partition in state.held and _has_moved_on(partition, state, context.state):
                log.info("The table %s goes on.", partition)
                context.apply(Held(partition, None))

    def release_missing(self) -> None:
        """A table that halted before it had an offset, and was then dropped, has nothing left to retry."""
        context = self._context
        missing = context.state.held.keys() - context.partitions.keys() - context.checkpoint.offsets.keys()
        context.apply(*(Held(name, None) for name in missing))

    def hold(self, partition: str, error: OmnifeedError) -> None:
        if not self._enabled:
            raise error
        context, now, last = self._context, time.monotonic(), self._context.state.held.get(partition)
        delay = _FIRST_RETRY_SECONDS
        if last:
            delay = max(min(2 * last.delay, _LONGEST_RETRY_SECONDS), (now - last.retry_at) / _RETRYING_SHARE)
        if last is None or str(last.error) != str(error):
            log.error(
                "The table %s has halted, and the other tables go on. %s (omnifeed keeps trying.)",
                partition,
                error,
            )
        context.apply(Held(partition, Hold(error, now + delay, delay)))
        # Drop the caches, so that the retry sees what the operator has fixed.
        context.source.forget(partition)
        context.scanner.cursors.forget(partition)
        context.schemas.forget(partition)
        if (stream := context.streams.get(partition)) and stream.topic:
            context.sink.forget_limit(stream.topic.name)


def _has_moved_on(partition: str, before: State, after: State) -> bool:
    """Whether a task took the partition past what it halted at. Events of an unfinished commit may still be dropped."""
    was, now = before.checkpoint.offsets.get(partition), after.checkpoint.offsets.get(partition)
    if partition not in after.turns or not (was and now):
        return partition not in after.turns
    return was.commit != now.commit or (not now.open_commit and before.checkpoint.seq != after.checkpoint.seq)


def _name_the_table(error: OmnifeedError, table: str) -> None:
    """Narrows the commands that the error suggests, so that they leave the other tables alone."""
    message = str(error).replace("`omnifeed reset --to", f"`omnifeed reset --table {table} --to")
    error.args = (message.replace("`omnifeed resnapshot`", f"`omnifeed resnapshot {table}`"),)
