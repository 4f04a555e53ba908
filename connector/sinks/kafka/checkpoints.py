"""Reads a connector's checkpoint from its topic. Reading does not fence the running connector."""

from collections.abc import Iterator
from weakref import WeakKeyDictionary

from confluent_kafka import Message

from ....store.errors import Halt, Reason
from ....store.remedies import RESET, Advice, Command
from ...state.checkpoint import Checkpoint, Topic
from ...state.checkpoint_records import ROOT, assemble, is_part
from ...state.codec import NewerCheckpoint
from .topics import Topics

_FIRST_WINDOW = 8
_LARGEST_WINDOW = 2048


class CheckpointTopic:
    """The latest value of each key, up to the offset `end`. Each `read` fetches only the records that are new."""

    def __init__(self) -> None:
        self._start_over(None)

    def read(self, topics: Topics, *, settled: bool = True) -> None:
        """Reads to the topic's end. With `settled` False, it stops where the first open transaction begins."""
        name = topics.own("checkpoint")
        topic = topics.describe([name])().get(name)
        end = topics.ends(topic, stable=not settled)[0] if topic else 0
        if topic != self._topic or end < self.end:
            self._start_over(topic)
        for records in topics.read(name, {0: self.end}, {0: end}):
            for record in records:
                key, value = record.key() or b"", record.value()
                self._last, self._checkpoint = value, None
                if is_part(key) and value:
                    self.parts[key] = value
                elif is_part(key):
                    self.parts.pop(key, None)
        self.end = end

    def checkpoint(self) -> Checkpoint | None:
        if self._checkpoint is None and self._last is not None:
            self._checkpoint = assemble(self._last, self.parts)
        return self._checkpoint

    def _start_over(self, topic: Topic | None) -> None:
        self._topic, self.end = topic, 0
        self.parts: dict[bytes, bytes] = {}
        self._last: bytes | None = None
        self._checkpoint: Checkpoint | None = None


_cache = WeakKeyDictionary[Topics, CheckpointTopic]()


def read_topic(topics: Topics, *, settled: bool = True) -> CheckpointTopic:
    stored = _cache.pop(topics, None) or CheckpointTopic()
    stored.read(topics, settled=settled)
    try:
        stored.checkpoint()
    except Halt:
        # Between two reads, Kafka may have compacted away a value or a tombstone. Read the whole topic again.
        stored = CheckpointTopic()
        stored.read(topics, settled=settled)
    _cache[topics] = stored
    return stored


def read_checkpoint(topics: Topics, *, settled: bool = True) -> Checkpoint | None:
    """The last committed checkpoint. With `settled` False, it does not wait for an open transaction to end."""
    return read_topic(topics, settled=settled).checkpoint()


def require_checkpoint(topics: Topics, *, settled: bool = False) -> Checkpoint:
    checkpoint = read_checkpoint(topics, settled=settled)
    if checkpoint is None:
        raise Halt(
            Reason.CHECKPOINT,
            f"The connector {topics.clients.name} has no checkpoint on these brokers.",
            Advice("Check --name and --brokers, or start it with ", Command("run"), "."),
        )
    return checkpoint


def salvage_checkpoint(topics: Topics, *, settled: bool = True) -> tuple[Checkpoint | None, bool]:
    """The last checkpoint that can be read, and whether it is the topic's last record."""
    stored = read_topic(topics, settled=settled)
    for at, record in enumerate(newest_first(topics, stored.end)):
        try:
            if at == 0 or record.key() == ROOT:
                return assemble(record.value() or b"", stored.parts), at == 0
        except NewerCheckpoint:
            raise
        except Halt:
            continue
    return None, False


def require_no_history(topics: Topics) -> None:
    """Halts if the connector's topics hold records. Without a checkpoint, that means the checkpoint was lost."""
    for name in topics.names():
        if name not in (topics.own("checkpoint"), topics.own("control")) and any(topics.replay(name)):
            raise Halt(
                Reason.CHECKPOINT,
                f"There is no checkpoint, but {name} holds records, so starting afresh would publish them again.",
                Advice("Publish all current rows again with ", RESET, ", or choose another name."),
            )


def newest_first(topics: Topics, end: int) -> Iterator[Message]:
    """Reads backwards in windows, since the topic can be long before it is compacted."""
    name, window = topics.own("checkpoint"), _FIRST_WINDOW
    while end > 0:
        start = max(end - window, 0)
        records = [record for batch in topics.read(name, {0: start}, {0: end}) for record in batch]
        yield from reversed(records)
        # A window without committed records takes no memory, so the next one may exceed the usual limit.
        end, window = start, min(window * 4, _LARGEST_WINDOW) if records else window * 4
