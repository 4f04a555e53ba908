"""Groups steps into Kafka transactions, each of which ends with the checkpoint of its last step."""

import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass

from ....store import clock
from ....store.errors import Halt, OmnifeedError
from ...catalog.branch_topics import is_branch_topic
from ...formats import dead_letters
from ...formats.events import DeadLetterMessage, Events, Message
from ...state.checkpoint import Checkpoint, Topic
from ...state.checkpoint_records import CheckpointWriter
from ...telemetry.metrics import Metrics, Tally
from .checkpoints import CheckpointTopic, read_topic
from .errors import Fenced, KafkaUnreachable
from .expected_topics import ExpectedTopics
from .hanging_transactions import start_clean
from .lost_topics import LostTopics
from .producer import Renew
from .topics import Topics, places_of

# A source commit's steps are buffered up to these limits. One that ends within them shares a transaction with others.
# A larger one starts a transaction of its own, so that it is split only if it must be.
_HELD_EVENTS = 10_000
_HELD_BYTES = 16 << 20
_SHARED_SECONDS = 1.0
_FLUSH_SECONDS = 0.5  # Records for a deleted topic would wait until the transaction expires.
_MARKER_SECONDS = 5.0


@dataclass(frozen=True)
class EncodedStep:
    records: Sequence[Events | Message]
    checkpoint: Checkpoint
    whole: bool
    commits: int

    @property
    def events(self) -> int:
        """Dead letters count too, so that a commit of bad rows is held and split like any other."""
        return sum(
            len(r) if isinstance(r, Events) else isinstance(r, DeadLetterMessage) for r in self.records
        )


class Publisher:
    """Sends steps to Kafka, and decides where each transaction ends. `committed` moves only after Kafka confirms a commit."""

    def __init__(
        self, topics: Topics, own_topics: Sequence[Topic], metrics: Metrics, lost: LostTopics
    ) -> None:
        self._topics, self._own, self._metrics, self._lost = topics, own_topics, metrics, lost
        self._transactions, self._foreign = start_clean(topics)
        self._max_events = topics.clients.settings.kafka.max_transaction_events
        self.committed: Checkpoint | None = None
        self._expected_end: int | None = None  # Until the first commit: where the checkpoint topic must end.
        self._expected = ExpectedTopics()
        self._placed = set[str]()  # Topics whose partitions the producer knows.
        self._last: EncodedStep | None = None  # The last step sent in the open transaction.
        self._tally, self._written, self._began = Tally(), set[str](), 0.0
        self._held: list[EncodedStep] = []
        self._writer: CheckpointWriter | None = None
        self._in_doubt = False  # Kafka has been asked to commit, and has not answered.

    def load(self) -> Checkpoint | None:
        """Reads the checkpoint. The previous producer is fenced by now, so its last transaction is committed or aborted."""
        stored = self._read_checkpoint_topic()
        self.committed = stored.checkpoint()
        return self.committed

    def add(self, step: EncodedStep) -> None:
        with self._cleaning_up():
            self._held.append(step)
            if step.whole or self._inside_commit() or self._is_large(self._held):
                held, self._held = self._held, []
                self._send(held)
            if self._last and self._is_old():
                self._commit()

    def tick(self) -> None:
        """To be called a few times a second while no step comes."""
        self._transactions.listen()
        with self._cleaning_up():
            if self._last and self._is_old():
                self._commit()

    def finish(self) -> None:
        """Commits the open transaction. If it ends inside a source commit, it is aborted, so that the commit is not split."""
        self._held = []
        if self._inside_commit():
            self._metrics.transaction("aborted")
            self._last = None
            # Send the records first, since a broker refuses to abort a transaction that it has received nothing of.
            self._transactions.flush(_FLUSH_SECONDS)
            self._transactions.abort()
        elif self._last:
            with self._cleaning_up():
                self._commit()

    def close(self) -> None:
        self._transactions.discard()

    @contextmanager
    def _cleaning_up(self) -> Iterator[None]:
        try:
            yield
        except OmnifeedError as error:
            if self._last:
                self._metrics.transaction(
                    "unknown" if self._in_doubt and not isinstance(error, Fenced) else "aborted"
                )
                if not isinstance(error, KafkaUnreachable) or isinstance(error, Renew):
                    with suppress(OmnifeedError):  # Otherwise consumers would wait on it until it expires.
                        self._transactions.abort()
            raise

    def _read_checkpoint_topic(self) -> CheckpointTopic:
        stored = read_topic(self._topics)
        self._writer, self._expected_end = CheckpointWriter(stored.parts), stored.end
        return stored

    def _send(self, group: Sequence[EncodedStep]) -> None:
        # A source commit that may not fit starts a Kafka transaction of its own, so that it is split only if it must be.
        may_not_fit = not group[-1].whole or not self._has_room_for(sum(step.events for step in group))
        if self._last and self._last.whole and may_not_fit:
            self._commit()
        for step in group:
            if self._last and self._tally.total and not self._has_room_for(step.events):
                self._commit()
            self._send_step(step)

    def _has_room_for(self, events: int) -> bool:
        return self._tally.total + events <= self._max_events

    def _send_step(self, step: EncodedStep) -> None:
        started = time.perf_counter()
        if self._last is None:
            self._begin()
        self._last = step
        for record in step.records:
            self._transactions.send(record)
            self._written.add(record.topic)
            self._tally.add(record)
        self._tally.commits += step.commits
        if step.records:
            self._metrics.spent("produce", time.perf_counter() - started)

    def _begin(self) -> None:
        # A reset writes without loading, since the checkpoint may be unreadable.
        if self._writer is None:
            self._read_checkpoint_topic()
        self._transactions.begin()
        self._tally, self._written, self._began = Tally(), set(), clock.monotonic()

    def _commit(self) -> None:
        assert self._last and self._writer
        started, checkpoint = time.perf_counter(), self._last.checkpoint
        checkpoints = self._topics.own("checkpoint")
        # 1. The checkpoint joins the transaction.
        for key, value in (records := self._writer.records(checkpoint)):
            self._transactions.send(Message(checkpoints, key, value))
        # 2. The topics must be those that the checkpoint names.
        written = self._check_topics(checkpoint, len(records))
        # 3. Commit. Only then does the position move.
        self._in_doubt = True
        self._transactions.commit()
        self.committed, self._last, self._in_doubt = checkpoint, None, False
        self._metrics.transaction("committed")
        self._metrics.delivered(self._tally)
        self._tally = Tally()
        # 4. Kafka confirms a commit before it writes the markers, and can lose them.
        self._await_markers(checkpoint, written)
        self._metrics.spent("commit", time.perf_counter() - started)

    def _await_markers(self, checkpoint: Checkpoint, written: Sequence[Topic]) -> None:
        """Records without their marker would hold consumers back, and be lost if the next transaction is aborted."""
        letters = self._topics.own(dead_letters.TOPIC)
        if letters in self._written and any(map(checkpoint.generation, checkpoint.offsets)):
            # Shards have transactions open there.
            written = [topic for topic in written if topic.name != letters]
        places = [place for place in places_of(written) if place not in self._foreign]
        if unsettled := self._topics.unsettled(places, _MARKER_SECONDS):
            raise Renew(f"A transaction stays open on {unsettled[0][0]}.")

    def _check_topics(self, checkpoint: Checkpoint, checkpoint_records: int) -> list[Topic]:
        """Returns the topics that the transaction has written to. Raises if one was deleted, recreated or repartitioned.

        It asks the brokers only after every record has been assigned a partition, so it sees any partition count that the
        producer has used.
        """
        written = {*self._written, self._topics.own("checkpoint")}
        expected = self._expected.named(written, checkpoint.streams)
        own = {topic.name: topic for topic in self._own if topic.name in written}
        logs = sorted(name for name in written if is_branch_topic(self._topics.clients.name, name))
        if not written <= self._placed:
            self._transactions.flush(_FLUSH_SECONDS)
        answer = self._topics.describe([*(topic.name for topic in expected), *own, *logs])
        self._transactions.flush(_FLUSH_SECONDS)
        found = answer()
        self._require_same(expected, found)
        if any(found.get(name) != topic for name, topic in own.items()) or not found.keys() >= set(logs):
            raise Renew("One of the connector's own topics was deleted or changed.")
        self._placed |= written
        if self._expected_end is not None:
            self._require_end(own[self._topics.own("checkpoint")], self._expected_end + checkpoint_records)
            self._expected_end = None
        return list(found.values())

    def _require_same(self, expected: Sequence[Topic], found: Mapping[str, Topic]) -> None:
        try:
            self._topics.require_same(expected, found)
        except Halt as halt:
            if self._lost.finds_more(
                self.committed
            ):  # The next session holds that source, and the others go on.
                raise Renew(halt.statement) from halt
            raise

    def _require_end(self, checkpoints: Topic, end: int) -> None:
        """The first new checkpoint must directly follow the one that was read.

        A broker that does not know it has lost the leadership can serve an old checkpoint, but cannot accept a write.
        """
        self._transactions.require_delivered()
        if self._topics.ends(checkpoints)[0] != end:
            raise Renew("The checkpoint topic does not end where it did when it was read.")

    def _inside_commit(self) -> bool:
        return self._last is not None and not self._last.whole

    def _is_large(self, held: Sequence[EncodedStep]) -> bool:
        size = sum(r.values.nbytes for step in held for r in step.records if isinstance(r, Events))
        return size > _HELD_BYTES or sum(step.events for step in held) > min(_HELD_EVENTS, self._max_events)

    def _is_old(self) -> bool:
        longest = self._transactions.timeout / 4
        return clock.monotonic() - self._began > (
            longest if self._inside_commit() else min(longest, _SHARED_SECONDS)
        )
