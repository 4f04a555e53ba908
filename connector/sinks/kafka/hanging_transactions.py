"""Ends the connector's transactions that Kafka has left open on some partitions, as they should have ended.

The coordinator writes no marker to a partition that has no leader just then, as after a broker's crash (KAFKA-20734).
The records there hold consumers back, and share the fate of the same producer's next transaction on that partition.

A client can only get a marker there by sending a record, and consumers must not see that record. So whatever hangs is
aborted, and the records of a transaction that had been committed are then sent again, as they were. The publisher
begins no transaction before the last has ended everywhere, so at most one hangs, and nothing of the connector's lies
behind it. `shard_recovery.py` does the same for the producers of shards.
"""

from __future__ import annotations

import logging
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import closing, suppress

from confluent_kafka import TIMESTAMP_CREATE_TIME, Message, TopicPartition

from ....store import threads
from ....store.errors import Halt
from ...catalog.branch_topics import is_branch_topic
from ...catalog.topic_names import is_named_by
from ...formats import dead_letters
from ...state.checkpoint import Checkpoint
from ...state.phases import Trigger
from .checkpoints import newest_first, read_checkpoint
from .clients import TIMEOUT
from .control import Control, Leftover
from .errors import KafkaUnreachable
from .producer import FILLER_KEY, Transactions
from .topic_specs import SHARDS
from .topics import Place, Topics, places_of

log = logging.getLogger("omnifeed")

PRODUCER_THREADS = 16


def start_clean(topics: Topics) -> tuple[Transactions, set[Place]]:
    """Creates the connector's producer, with no transaction of its predecessors open.

    Also returns the partitions on which another application's transaction is open.
    """
    transactions = Transactions(topics)
    with closing(Control(topics)) as control:
        try:
            control.catch_up()
            leftovers = control.leftovers or find_leftovers(topics)
        except BaseException:
            transactions.discard()
            raise
        if not leftovers:
            return transactions, set()
        transactions.discard()
        foreign = _settle(topics, control, leftovers)
    return Transactions(topics), foreign


def _settle(topics: Topics, control: Control, leftovers: Sequence[Leftover]) -> set[Place]:
    """It can be repeated after a crash at any point. Returns the partitions that an abort did not free."""
    log.warning(
        "A transaction is still open on %s. Ending it, if it is this connector's.", leftovers[0].topic
    )
    # 1. Once the records are aborted, nothing else shows that they had been committed.
    control.note_leftovers(leftovers)
    # 2. Abort.
    own = _abort(topics, leftovers)
    # 3. Send the committed records again.
    _restore(topics, own)
    # 4. Timestamps are evidence and no proof, so the topics are compared with the source.
    doubtful = {leftover.topic for leftover in own if leftover.doubtful}
    if doubtful:
        ask_for_repair(topics, doubtful)
    control.note_leftovers(())
    return {leftover.place for leftover in leftovers} - {leftover.place for leftover in own}


def _abort(topics: Topics, leftovers: Sequence[Leftover]) -> list[Leftover]:
    """Returns those that the abort has ended, which shows that they were this connector's."""
    places = [leftover.place for leftover in leftovers]
    abort_on(topics, [None], places)
    # Release 0.2 could close a generation of shards and leave their records open.
    if (left := topics.unsettled(places)) and (shards := known_shards(topics)):
        abort_on(topics, shards, left)
    stable = topics.offsets(places, stable=True)
    return [leftover for leftover in leftovers if stable[leftover.place] >= leftover.end]


def _restore(topics: Topics, aborted: Sequence[Leftover]) -> None:
    lost = [leftover for leftover in aborted if leftover.committed and not _is_restored(topics, leftover)]
    if lost:
        send_again(topics, None, (record for leftover in lost for record in _records(topics, leftover)))
        require_settled(topics, [leftover.place for leftover in lost])


def abort_on(topics: Topics, ids: Sequence[str | None], places: Sequence[Place]) -> None:
    """Aborts whatever these transactional ids have open on the partitions. None is the connector's own."""

    def abort(id: str | None) -> None:
        transactions = Transactions(topics, id)
        try:
            transactions.abort_on(places)
        finally:
            transactions.discard()
        Transactions(topics, id).discard()  # Initializing it waits for the markers.

    before = topics.offsets(places)
    with threads.current().executor(PRODUCER_THREADS, "fencer") as pool:
        list(pool.map(abort, ids))
    after = topics.offsets(places)
    # Each id adds a record and a marker, unless another crash has lost this marker too.
    if any(after[place] < before[place] + 2 * len(ids) for place in places):
        raise KafkaUnreachable(f"Kafka did not abort the transaction on {places[0][0]}. Check the brokers.")


def known_shards(topics: Topics) -> list[str]:
    """The transactional ids of the shards of every table that has ever had any, for when no checkpoint names them."""
    name = topics.own(SHARDS)
    topic = topics.describe([name])().get(name)
    ends = topics.ends(topic) if topic else {}
    batches = topics.read(name, dict.fromkeys(ends, 0), ends, committed=False)
    keys = {(record.key() or b"").decode(errors="replace") for batch in batches for record in batch}
    reported = {key for key in keys if key.startswith(topics.own("shard-"))}
    # A shard may have sent rows, and no progress yet.
    indexes = range(topics.clients.settings.snapshot.shards)
    return sorted(reported | {f"{id.rpartition('-')[0]}-{index}" for id in reported for index in indexes})


def send_again(topics: Topics, id: str | None, records: Iterator[Message]) -> None:
    """Commits copies of aborted records, and waits until Kafka has ended that transaction."""
    transactions = Transactions(topics, id)
    try:
        transactions.begin()
        for record in records:
            transactions.send_copy(record)
        transactions.commit()
    finally:
        transactions.discard()
    Transactions(topics, id).discard()


def require_settled(topics: Topics, places: Sequence[Place]) -> None:
    if unsettled := topics.unsettled(places):
        raise KafkaUnreachable(f"Kafka did not end a transaction on {unsettled[0][0]}. Check the brokers.")


def ask_for_repair(topics: Topics, names: Collection[str]) -> None:
    """Has these topics compared with the source, or all if the checkpoint's is among them.

    The request stays on the control topic until it is done. A repair would fill a partial topic, so those are left out.
    """
    checkpoint = _last_checkpoint(topics)
    if checkpoint is None:
        return
    every = topics.own("checkpoint") in names
    streams = {
        id: stream.name
        for id, stream in checkpoint.trunk_streams.items()
        if stream.selected and stream.topic and not stream.partial and (every or stream.topic.name in names)
    }
    if streams:
        with closing(Control(topics)) as control:
            control.ask(Trigger.REPAIR_ASKED, list(streams))
        log.warning(
            "Kafka left a transaction half done, so omnifeed will verify and repair %s by itself.",
            ", ".join(sorted(streams.values())[:10]),
        )


def find_leftovers(topics: Topics) -> list[Leftover]:
    places = connector_places(topics)
    ends, stable = topics.offsets(places), topics.offsets(places, stable=True)
    if stable == ends:
        return []
    sharded = _topics_of_shards(topics)
    stable = {place: offset for place, offset in stable.items() if place[0] not in sharded}
    with topics.clients.trying("look at an open transaction"):
        firsts = {place: _record(topics, place, at) for place, at in stable.items() if at < ends[place]}
        uncommitted = _uncommitted(topics, firsts, stable)
    return [
        Leftover(
            topic=place[0],
            partition=place[1],
            start=stable[place],
            end=ends[place],
            committed=place not in uncommitted,
            # The brokers' own times do not keep the order in which the records were sent.
            doubtful=place not in uncommitted or first.timestamp()[0] != TIMESTAMP_CREATE_TIME,
        )
        for place, first in firsts.items()
    ]


def _uncommitted(topics: Topics, firsts: Mapping[Place, Message], stable: Mapping[Place, int]) -> set[Place]:
    """A transaction's checkpoint is sent last, so records that are newer than the last one were not committed."""
    checkpoints = topics.own("checkpoint"), 0
    last = next(newest_first(topics, stable[checkpoints]), None)
    since = -1 if last is None else sent_at(last)
    # If the checkpoint topic is open too, only the other partitions can show that the transaction was committed.
    if checkpoints in firsts and _committed_after(topics, stable, since):
        return set()
    return {place for place, first in firsts.items() if sent_at(first) > since}


def connector_places(topics: Topics) -> list[Place]:
    """The partitions of the connector's topics. Another application's topic may share the prefix, and is left out."""
    template, own = topics.clients.settings.topic_template, set(topics.own_configs)
    listed = topics.names()
    names = own.union(name for name in listed if is_named_by(template, name))
    names.update(name for name in listed if is_branch_topic(topics.clients.name, name))
    found = topics.describe(sorted(names))()
    if not own <= found.keys():
        raise KafkaUnreachable("One of the connector's own topics is missing. Try again.")
    return places_of(found.values())


def _topics_of_shards(topics: Topics) -> set[str]:
    """Those on which an open transaction may be a shard's. Closing its generation ends it."""
    checkpoint = _last_checkpoint(topics)
    sharded = sharded_topics(checkpoint).values() if checkpoint else ()
    shared = [topics.own(dead_letters.TOPIC)] if sharded else []
    return {topics.own(SHARDS), *sharded, *shared}


def sharded_topics(checkpoint: Checkpoint) -> dict[str, str]:
    """By stream, the data topics that have a generation of shards."""
    found = {}
    for id, stream in checkpoint.streams.items():
        generation = checkpoint.generation(stream.partition)
        if generation and stream.topic and generation.collection == stream.collection:
            found[id] = stream.topic.name
    return found


def _last_checkpoint(topics: Topics) -> Checkpoint | None:
    with suppress(Halt):  # Loading it reports the damage, and a reset must get past it.
        return read_checkpoint(topics, settled=False)
    return None


def sent_at(record: Message) -> int:
    return record.timestamp()[1]


def _record(topics: Topics, place: Place, offset: int) -> Message:
    with closing(topics.clients.consumer(committed=False)) as consumer:
        consumer.assign([TopicPartition(*place, offset)])
        for _ in range(3):  # An authorization error for the unused consumer group also arrives as a message.
            record = consumer.poll(TIMEOUT)
            if record is not None and not record.error() and record.offset() == offset:
                return record
    raise KafkaUnreachable(f"Cannot read the open transaction on {place[0]}. Check the brokers.")


def _records(topics: Topics, leftover: Leftover) -> Iterator[Message]:
    bounds = {leftover.partition: leftover.start}, {leftover.partition: leftover.end}
    for batch in topics.read(leftover.topic, *bounds, committed=False):
        yield from (record for record in batch if record.key() != FILLER_KEY)


def _is_restored(topics: Topics, leftover: Leftover) -> bool:
    """Only the copies can be committed behind the connector's own hanging records."""
    end = topics.offsets([leftover.place])[leftover.place]
    return any(topics.read(leftover.topic, {leftover.partition: leftover.start}, {leftover.partition: end}))


def _committed_after(topics: Topics, stable: Mapping[Place, int], since: int) -> bool:
    written = [place for place, end in stable.items() if end and place[0] != topics.own("control")]
    for (topic, partition), start in topics.offsets_since(written, since + 1).items():
        # The offset may be that of a marker that was written late, so check the records' own times.
        batches = topics.read(topic, {partition: start}, {partition: stable[topic, partition]})
        if any(sent_at(record) > since for batch in batches for record in batch):
            return True
    return False
