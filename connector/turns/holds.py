"""Keeps one partition's failure from stopping the others: it is set aside, and tried again."""

import logging
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager

from ...store import clock
from ...store.address import address_of, is_branch
from ...store.errors import OmnifeedError, Replaced, Unreachable
from ...store.login import LoginRenewed
from ...store.model import Source
from ...store.remedies import CommandTarget
from ..publishing.sequencer import Sequencer
from ..resync.policy import GapPolicy
from ..state.state import Hold, State
from ..state.updates.turns import Held, Released
from .backoff import next_delay

log = logging.getLogger("omnifeed")

_FIRST_RETRY_SECONDS = 1.0
# An attempt can read much before it fails again, and must leave time for the other tables.
_RETRYING_SHARE = 0.2


class Holds:
    def __init__(
        self,
        sequencer: Sequencer,
        source: Source,
        policy: GapPolicy,
        forget: Callable[[str], None],
        *,
        enabled: bool,
    ) -> None:
        """`forget` drops what is cached of a partition, so that the retry sees what the operator has fixed."""
        self._sequencer, self._source, self._policy = sequencer, source, policy
        self._forget, self._enabled = forget, enabled
        #: Whether the scans were ended on purpose, which makes them raise `Unreachable`.
        self.is_interrupted = False

    @contextmanager
    def guarding(self, partition: str | None) -> Iterator[None]:
        """Around one task. If it halts, its partition goes back to what was delivered, and is held."""
        state = self._sequencer.state
        try:
            yield
        except OmnifeedError as error:
            self._handle(error, partition, state)
        else:
            if (
                partition
                and partition in state.held
                and _has_moved_on(partition, state, self._sequencer.state)
            ):
                log.info("The %s goes on.", described(partition))
                self._sequencer.apply(Released(partition))

    def release_missing(self, partitions: Collection[str]) -> None:
        """A partition that halted before it had an offset, and was then dropped, has nothing left to retry."""
        state = self._sequencer.state
        missing = [
            name for name in state.held if name not in partitions and name not in state.checkpoint.offsets
        ]
        self._sequencer.apply(*(Released(name) for name in missing if not is_branch(name)))

    def hold(self, partition: str, error: OmnifeedError) -> None:
        """Raises the error if the others cannot go on without this partition."""
        if address_of(partition).source is not None:
            error.narrow_to(target_of(partition))
        if not self._can_hold(partition, error):
            raise error
        if self._sequencer.topics is None:  # It is logged here, before the consumer's caller can say so.
            error.rule_out_kafka()
        now, last = clock.monotonic(), self._sequencer.state.held.get(partition)
        delay = _FIRST_RETRY_SECONDS
        if last:
            delay = max(next_delay(last.delay), (now - last.retry_at) / _RETRYING_SHARE)
        if last is None or str(last.error) != str(error):
            log.error("%s %s (omnifeed keeps trying.)", halted_alone(partition), error)
        self._sequencer.apply(Held(partition, Hold(error, now + delay, delay)))
        self._forget(partition)

    def _handle(self, error: OmnifeedError, partition: str | None, before: State) -> None:
        if isinstance(error, Replaced) and self._policy.goes_on:
            # The table was dropped after the poll. The next poll applies `on_gap` to it.
            dropped, error = error, Unreachable(f"{error.statement} Try again once it is in place.")
            error.__cause__ = dropped
        if partition:
            error.narrow_to(target_of(partition))
        if partition is None or not self._can_hold(partition, error):
            raise error
        self._sequencer.roll_back(partition, before)  # A failure of the sink itself is raised again here.
        self.hold(partition, error)

    def _can_hold(self, partition: str, error: OmnifeedError) -> bool:
        if isinstance(error, Unreachable) and not self._is_one_sources_outage(error):
            return False
        return self._enabled and self._source.fails_alone(partition)

    def _is_one_sources_outage(self, error: Unreachable) -> bool:
        is_routine = self.is_interrupted or isinstance(error, LoginRenewed)
        return self._source.is_partial_outage(error) and not is_routine


def target_of(partition: str) -> CommandTarget:
    address = address_of(partition)
    return CommandTarget(address.table, address.source)


def described(partition: str) -> str:
    address = address_of(partition)
    if address.branch is not None:
        return f"branch {address}"
    return f"{'source' if address.table is None else 'table'} {address}"


def halted_alone(partition: str) -> str:
    is_folders_table = not is_branch(partition) and address_of(partition).source is None
    others = "the other tables go" if is_folders_table else "everything else goes"
    return f"The {described(partition)} has halted, and {others} on."


def _has_moved_on(partition: str, before: State, after: State) -> bool:
    """Whether a task took the partition past what it halted at. Events of an unfinished commit may still be dropped."""
    was, now = before.checkpoint.offsets.get(partition), after.checkpoint.offsets.get(partition)
    if partition not in after.turns or not (was and now):
        return partition not in after.turns
    return was.commit != now.commit or (not now.open_commit and before.checkpoint.seq != after.checkpoint.seq)
