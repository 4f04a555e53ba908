"""Plays a history to the real `subscribe`, for a consumer with `read_back` that crashes. It needs no model of Kafka."""

import random
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from unittest.mock import patch

import lance
import pyarrow as pa

from omnifeed.connector import subscribe
from omnifeed.connector.sinks.state_file import StateFile
from omnifeed.store import clock, threads
from tests.simulation.clock import ManualClock
from tests.simulation.history import History
from tests.simulation.kafka import Crash
from tests.simulation.threads import SeededThreads

_SETTINGS = {"source": {"key": ["id"]}, "on_gap": "diff", "kafka": {"max_transaction_events": 3}}
_SHOWN = pa.schema({"id": pa.int64(), "tag": pa.string()})
_HASTE = 0.5  # The chance that the next act's commits and cleanups come while the consumer is down.


class Subscriber:
    """One run, which crashes before each durable write whose number is in `crash_at`.

    It keeps only each row's tag. With a `state` file, a crash can leave a batch half applied or unacknowledged.
    Without one, a batch and its position are one write.
    """

    def __init__(self, history: History, seed: int, state: Path | None, crash_at: Collection[int] = ()):
        self._history, self._state, self._crash_at = history, state, crash_at
        self._rng, self._clock = random.Random(seed), ManualClock()
        self._held: dict[str, dict[int, str]] = {name: {} for name in history.versions}
        self._position: str | None = None
        self._shown: set[str] = set()  # The tables whose corrections have not ended.
        self._is_alive = True
        self.writes = self.crashes = self.comparisons = self.crashes_in_corrections = 0

    def play(self) -> "Subscriber":
        for act in range(len(self._history)):
            with self._history.act(act):
                self._catch_up(may_give_up=act + 1 < len(self._history))
        return self

    def _catch_up(self, *, may_give_up: bool) -> None:
        while True:
            self._live()
            if self._is_alive:
                break
            if may_give_up and self._rng.random() < _HASTE:
                return
        for name in self._held:
            head = max(self._surviving(name))
            assert self._held[name] == self._tags(name, head), f"{name} differs from its head"

    def _live(self) -> None:
        self._is_alive, self._shown = True, set()
        resume = {"state": self._state, "position": self._position}
        with (
            suppress(Crash),
            self._seeded(),
            subscribe(
                self._history.folder, follow=False, settings=_SETTINGS, read_back=self._read_back, **resume
            ) as batches,
        ):
            for batch in batches:
                self._take(batch)

    def _read_back(self, name: str) -> pa.Table:
        self.comparisons += 1
        self._shown.add(name)
        rows = [{"id": id, "tag": tag} for id, tag in self._held[name].items()]
        return pa.Table.from_pylist(self._rng.sample(rows, len(rows)), _SHOWN)

    def _take(self, batch) -> None:
        name, held, wanted = batch.type, self._held[batch.type], self._tags(batch.type, int(batch.commit.id))
        upserts = {row["id"]: row["tag"] for row in batch.upserts.to_pylist()}
        deletes = batch.deletes["id"].to_pylist()
        assert not batch.truncate, f"{name} was truncated"
        assert upserts.items() <= wanted.items(), f"{batch} has a row that its version lacks"
        if name in self._shown:
            assert not upserts.items() & held.items(), f"{batch} has a row that was right"
            assert held.keys() >= set(deletes), f"{batch} deletes a row that was not shown"
        self._apply(batch, upserts, deletes)
        if batch.ends_commit:
            may_be_repeating = self._state and name not in self._shown
            # A commit that a cleanup has cut short is ended too, before the corrections.
            assert held == wanted or may_be_repeating or int(batch.commit.id) not in self._surviving(name), (
                f"{name} differs from version {batch.commit.id}"
            )
            self._shown.discard(name)

    def _apply(self, batch, upserts: dict[int, str], deletes: list[int]) -> None:
        held = self._held[batch.type]
        self._write()
        for id in deletes:
            held.pop(id, None)
        if self._state and deletes and upserts:
            self._write()
        held.update(upserts)
        if self._state:
            batch.ack()
        else:
            self._position = batch.position

    def _surviving(self, name: str) -> list[int]:
        return [each["version"] for each in lance.dataset(self._history.folder / f"{name}.lance").versions()]

    def _tags(self, name: str, version: int) -> dict[int, str]:
        return {row["id"]: row["tag"] for row in self._history.versions[name][version]}

    def _write(self) -> None:
        """Comes before each durable write."""
        if self._is_alive:
            self._is_alive = self.writes not in self._crash_at
            self.writes += 1
            self.crashes += not self._is_alive
            self.crashes_in_corrections += bool(self._shown) and not self._is_alive
        if not self._is_alive:
            raise Crash

    @contextmanager
    def _seeded(self) -> Iterator[None]:
        store, withdraw_note, note_exact = StateFile.store, StateFile.withdraw_note, StateFile.note_exact

        def durable(method):
            def write(*arguments):
                self._write()
                method(*arguments)

            return write

        def note_unless_dead(file):
            with suppress(Crash):  # Closing goes on to free the lock, as the end of a process would.
                durable(note_exact)(file)

        with (
            clock.using(self._clock),
            patch("os.fsync"),  # No power is cut, and it would take much of the time.
            threads.using(SeededThreads(self._rng, self._clock)),
            patch.object(StateFile, "store", durable(store)),
            patch.object(StateFile, "withdraw_note", durable(withdraw_note)),
            patch.object(StateFile, "note_exact", note_unless_dead),
        ):
            yield
