"""A connector's topics: creating them, checking that they are still the same, and reading them back."""

from __future__ import annotations

import logging
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, suppress
from functools import cached_property
from typing import Any

import orjson
from confluent_kafka import (
    IsolationLevel,
    KafkaError,
    KafkaException,
    Message,
    TopicCollection,
    TopicPartition,
)
from confluent_kafka.admin import ConfigResource, OffsetSpec, ResourceType

from ....store import clock
from ....store.errors import Halt, Reason
from ....store.remedies import RESET, Advice, Command
from ...catalog.topic_names import is_named_by
from ...formats.refusals import Limit
from ...state.checkpoint import Topic
from ..topic_store import StoredColumns
from .clients import TIMEOUT, Clients
from .creation import TopicCreator
from .errors import KafkaUnreachable
from .topic_specs import FOR_EVER, SHARDS, TopicSpec, TopicSpecs
from .waiting import eventually, retried

log = logging.getLogger("omnifeed")

_USUAL_LIMIT = 1_048_588
# A broker makes the files of all the partitions of a request before it shows the topics of the next.
_SECONDS_PER_PARTITION = 0.01
_BYTES_PER_READ = 4 << 20
_RECORDS_PER_READ = 5000
_NO_ID = "AAAAAAAAAAAAAAAAAAAAAA"
_ABSENT = (KafkaError.UNKNOWN_TOPIC_OR_PART, KafkaError._UNKNOWN_TOPIC)
_MAY_NOT = (
    KafkaError.TOPIC_AUTHORIZATION_FAILED,
    KafkaError.CLUSTER_AUTHORIZATION_FAILED,
    KafkaError.POLICY_VIOLATION,
)

Ends = dict[int, int]
Place = tuple[str, int]  # A topic and one of its partitions.


def places_of(topics: Iterable[Topic]) -> list[Place]:
    return [(topic.name, partition) for topic in topics for partition in range(topic.partitions)]


class Topics:
    def __init__(self, clients: Clients) -> None:
        self.clients = clients
        self.admin, self.failed = clients.admin(), False
        self._renewals = clients.renewals
        self._kafka = clients.settings.kafka
        self._specs = TopicSpecs(clients.settings)
        self.own_configs = {self.own(suffix): spec for suffix, spec in self._specs.own.items()}
        self._limits: dict[str, Limit] = {}
        self.just_created: Collection[str] = ()  # By the last call that opened topics.
        # Another producer's open transaction hides the end of a topic until it ends or expires.
        self.patience = clients.transaction_ms / 1000 + 3 * TIMEOUT

    def reconnect_if_failed(self) -> None:
        """librdkafka keeps sending admin requests to the broker that it first chose, even a dead one, and keeps its login."""
        if self.failed or self._renewals != self.clients.renewals:
            self.admin, self.failed = self.clients.admin(), False
            self._renewals = self.clients.renewals

    def own(self, suffix: str) -> str:
        return f"{self.clients.name}.{suffix}"

    def prepare(self) -> list[Topic]:
        """Creates the connector's own topics where they are missing, and checks them."""
        topics = self._open(self.own_configs)
        self.check_own(topics)
        return topics

    def open_shard_progress(self) -> Topic:
        """A snapshot that has been divided needs this topic to its end, even if `snapshot.shards` is 1 by then."""
        return self._open({self.own(SHARDS): self._specs.shards})[0]

    def check_own(self, topics: Sequence[Topic]) -> None:
        configs = self.learn_limits([topic.name for topic in topics])
        for topic in topics:
            policy = configs.get(topic.name, {}).get("cleanup.policy", "compact")
            if topic.name == self.own("checkpoint") and policy != "compact":
                raise Halt(
                    Reason.TOPIC,
                    f"{topic.name} has cleanup.policy={policy}, under which Kafka could delete the checkpoint. "
                    "Set it to compact.",
                )
            if topic.partitions != 1:
                raise Halt(
                    Reason.TOPIC, f"{topic.name} has {topic.partitions} partitions. Make it again with one."
                )

    def open_topics(self, names: Sequence[str], *, keyless: bool = False) -> list[Topic]:
        topics = self._open(dict.fromkeys(names, self._specs.of_data(keyless=keyless)))
        self.learn_limits(names)
        return topics

    def open_log(self, name: str) -> Topic:
        (topic,) = self._open({name: self._specs.log})
        self.learn_limits([name])
        return topic

    def require_kept(self, topic: Topic) -> None:
        config = self.configs([topic.name]).get(topic.name, {})
        if wrong := [
            f"{key}={config[key]}" for key, value in FOR_EVER.items() if config.get(key) not in (None, value)
        ]:
            raise Halt(
                Reason.TOPIC,
                f"{topic.name} has {', '.join(wrong)}, under which Kafka drops records. Its table has no key, so its "
                f"rows are counted from all of them. Run: kafka-configs.sh --bootstrap-server {self._kafka.brokers} "
                f"--alter --topic {topic.name} --add-config {','.join(f'{k}={v}' for k, v in FOR_EVER.items())}",
            )

    def adopt(self, topic: Topic, *, keyless: bool = False) -> Topic:
        (now,) = self.open_topics([topic.name], keyless=keyless)
        if now.id == topic.id and now.partitions != topic.partitions and not self.is_empty(now):
            raise _more_partitions(topic, now)
        return now

    def describe(self, names: Sequence[str]) -> Callable[[], dict[str, Topic]]:
        """Asks now; the function that it returns waits for the answer. Missing topics are left out."""
        unique = list(dict.fromkeys(names))  # Streams can share a topic, and Kafka refuses a repeated name.
        asked = self.admin.describe_topics(TopicCollection(unique), request_timeout=TIMEOUT) if unique else {}

        def answer() -> dict[str, Topic]:
            found: dict[str, Topic] = {}
            for name, future in asked.items():
                try:
                    topic = future.result()
                except KafkaException as error:
                    if error.args[0].code() not in _ABSENT:
                        raise self.clients.translate(error, f"describe {name}") from error
                else:
                    id = str(topic.topic_id)
                    found[name] = Topic(name, None if id == _NO_ID else id, len(topic.partitions))
            return found

        return answer

    def require_same(self, expected: Sequence[Topic], found: Mapping[str, Topic]) -> None:
        for topic in expected:
            now = found.get(topic.name) or self._eventually([topic.name], 2.0).get(topic.name)
            if now is None or (now.id and topic.id and now.id != topic.id):
                raise Halt(
                    Reason.TOPIC,
                    f"The topic {topic.name} was deleted{' and made again' if now else ''}, and its records went "
                    "with it.",
                    Advice(
                        "Fill every topic again with ",
                        RESET,
                        ", or just this one with ",
                        Command("resnapshot", (topic.name,)),
                        ".",
                    ),
                )
            if now.partitions != topic.partitions:
                raise _more_partitions(topic, now)

    def names(self) -> list[str]:
        """Every topic of this connector that exists."""
        with self.clients.trying("list the topics"):
            listed = self.admin.list_topics(timeout=TIMEOUT).topics
        announced = () if self.clients.settings.topic_template.startswith(self.own("")) else self._announced()
        return sorted(name for name in listed if name.startswith(self.own("")) or name in announced)

    def _announced(self) -> set[str]:
        """Outside the connector's prefix, a name that fits `kafka.topic` may be anyone's, so the schema records decide.

        Those of an open transaction count too, since it may have written to a new topic.
        """
        name, announced = self.own("schema"), set[str]()
        found = self.describe([name])().get(name)
        ends = self.ends(found) if found else {}
        for messages in self.read(name, dict.fromkeys(ends, 0), ends, committed=False):
            for message in messages:
                with suppress(ValueError, KeyError, TypeError):  # omnifeed did not write it.
                    announced.add(str(orjson.loads(message.value() or b"")["topic"]))
        return {topic for topic in announced if is_named_by(self.clients.settings.topic_template, topic)}

    def holds_records(self, name: str) -> bool:
        """Aborted records do not count."""
        return any(self.replay(name))

    def limit(self, topic: str) -> Limit:
        if topic not in self._limits:
            self.learn_limits([topic])
        return self._limits[topic]

    def knows_limit(self, topic: str) -> bool:
        return topic in self._limits

    def forget_limits(self) -> None:
        self._limits = {}

    def lower_limit(self, topic: str, refused: int) -> None:
        """Guesses a limit below a size that was refused, for a topic whose settings Kafka does not allow reading."""
        self._limits[topic] = Limit(min(self.limit(topic).bytes, refused) * 3 // 4, self.limit(topic).setting)

    def smallest_limit(self) -> int:
        return min((limit.bytes for limit in self._limits.values()), default=_USUAL_LIMIT)

    def learn_limits(self, names: Sequence[str]) -> dict[str, dict[str, str]]:
        configs = self.configs(names)
        for name in names:
            if name not in configs and name in self._limits:
                continue  # Keep the limit learnt from a refused record, which is better than the default.
            size = configs.get(name, {}).get("max.message.bytes") or self._chosen_limit
            self._limits[name] = self._limit_with(name, size)
        return configs

    def limit_once_created(self, name: str) -> Limit:
        """The limit of a topic that does not exist yet: the one in `topic_config`, or else the brokers' default."""
        size = None if name in self.own_configs else self._chosen_limit
        return self._limit_with(name, size or self._brokers_limit)

    @property
    def _chosen_limit(self) -> str | None:
        return self._specs.data.config.get("max.message.bytes")

    @cached_property
    def _brokers_limit(self) -> str | None:
        """None if Kafka does not allow reading it."""
        with self.clients.trying("describe the brokers"):
            broker = self.admin.describe_cluster(request_timeout=TIMEOUT).result().nodes[0]
            resource = ConfigResource(ResourceType.BROKER, str(broker.id))
            try:
                answer = self.admin.describe_configs([resource], request_timeout=TIMEOUT)[resource]
                return answer.result()["message.max.bytes"].value
            except KafkaException as error:
                if error.args[0].code() not in _MAY_NOT:
                    raise
                return None

    def _limit_with(self, name: str, topic_size: str | None) -> Limit:
        client = self._kafka.client.get("message.max.bytes")
        limits = [Limit(int(topic_size or _USUAL_LIMIT), f"max.message.bytes of the topic {name}")]
        limits += [Limit(int(client), "message.max.bytes in kafka.client")] if client else []
        return min(limits, key=lambda limit: limit.bytes)

    def configs(self, names: Sequence[str]) -> dict[str, dict[str, str]]:
        resources = [ConfigResource(ResourceType.TOPIC, name) for name in dict.fromkeys(names)]
        configs: dict[str, dict[str, str]] = {}
        for resource, future in (
            self.admin.describe_configs(resources, request_timeout=TIMEOUT) if names else {}
        ).items():
            try:
                configs[resource.name] = {key: entry.value for key, entry in future.result().items()}
            except KafkaException as error:
                if error.args[0].code() not in _MAY_NOT:
                    raise self.clients.translate(error, f"read the settings of {resource.name}") from error
                log.warning(
                    "Kafka does not allow reading the settings of %s, so they are not checked.", resource.name
                )
        return configs

    def is_empty(self, topic: Topic) -> bool:
        return not any(self.ends(topic).values())

    def ends(self, topic: Topic, *, stable: bool = False) -> Ends:
        """Each partition's true end, or with `stable` the offset up to which every transaction has ended."""
        offsets = self.offsets(places_of([topic]), stable=stable)
        return {partition: end for (_, partition), end in offsets.items()}

    def offsets(self, places: Sequence[Place], *, stable: bool = False) -> dict[Place, int]:
        isolation = IsolationLevel.READ_COMMITTED if stable else IsolationLevel.READ_UNCOMMITTED
        query: dict[TopicPartition, Any] = {TopicPartition(*place): OffsetSpec.latest() for place in places}

        def ask() -> dict[Place, int]:
            answers = self.admin.list_offsets(query, isolation_level=isolation, request_timeout=TIMEOUT)
            ends = {(at.topic, at.partition): future.result().offset for at, future in answers.items()}
            # When a whole request to a leader fails, librdkafka gives no error, only negative offsets.
            if any(end < 0 for end in ends.values()):
                raise KafkaException(KafkaError(KafkaError._TRANSPORT, "a leader did not answer"))
            return ends

        # Retried, because a new partition has no leader at first.
        with self.clients.trying(f"find the end of {places[0][0]}"):
            return retried(ask, TIMEOUT, lambda error: error.code() not in _MAY_NOT, pause=0.05)

    def unsettled(self, places: Sequence[Place], seconds: float = 0) -> list[Place]:
        """The partitions on which a transaction is open now, and still is after waiting that long."""
        if not places:
            return []
        ends = self.offsets(places)

        def still_open() -> list[Place]:
            stable = self.offsets(places, stable=True)
            return [place for place in places if stable[place] < ends[place]]

        return eventually(still_open, seconds, pause=0.01, accept=lambda found: not found)

    def offsets_since(self, places: Sequence[Place], timestamp_ms: int) -> dict[Place, int]:
        """Each partition's first offset with that timestamp or a later one. Those without any are left out."""
        if not places:
            return {}
        asked = [TopicPartition(*place, max(timestamp_ms, 0)) for place in places]
        with (
            self.clients.trying(f"search {places[0][0]}"),
            closing(self.clients.consumer(committed=False)) as consumer,
        ):
            found = consumer.offsets_for_times(asked, TIMEOUT)
            for start in found:
                if start.error:
                    raise KafkaException(start.error)
        return {(start.topic, start.partition): start.offset for start in found if start.offset >= 0}

    def replay(self, topic: str, ends: Ends | None = None) -> Iterator[StoredColumns]:
        if ends is None:
            found = self.describe([topic])().get(topic)
            ends = self.ends(found) if found else {}
        for messages in self.read(topic, dict.fromkeys(ends, 0), ends):
            yield StoredColumns(
                [message.key() for message in messages],
                [message.value() for message in messages],
                [message.headers() for message in messages],  # pyright: ignore[reportArgumentType]
                [message.partition() or 0 for message in messages],
            )

    def read(
        self, topic: str, starts: Ends, ends: Ends, *, committed: bool = True
    ) -> Iterator[list[Message]]:
        """The committed records between these offsets. A timeout raises, so it cannot be mistaken for the end."""
        unread = {partition for partition, end in ends.items() if end > starts[partition]}
        if not unread:
            return
        with (
            self.clients.trying(f"read {topic}"),
            closing(self.clients.consumer(committed=committed)) as consumer,
        ):
            consumer.assign([TopicPartition(topic, partition, starts[partition]) for partition in unread])
            deadline, count = clock.monotonic() + self.patience, 100
            while unread:
                messages, ended = _up_to(ends, consumer.consume(count, 0.01))
                unread -= ended
                if messages:
                    yield messages
                    deadline = clock.monotonic() + self.patience
                    count = _next_count(messages)
                elif clock.monotonic() > deadline:
                    raise KafkaUnreachable(
                        f"Cannot read {topic} to its end: the brokers do not answer, or another producer has a "
                        "transaction open on it. Try again."
                    )

    def create(self, wanted: Mapping[str, TopicSpec], *, dry_run: bool = False) -> Collection[str]:
        """Returns those that did not exist yet."""
        return TopicCreator(self.clients, self.admin).create(wanted, dry_run=dry_run)

    def try_creating(self, names: Sequence[str], keyless: Collection[str] = ()) -> None:
        """Asks whether these could be created, each with the settings that it would get, and creates none."""
        specs = {name: self._specs.of_data(keyless=name in keyless) for name in names}
        self.create({name: self.own_configs.get(name, spec) for name, spec in specs.items()}, dry_run=True)

    def _open(self, wanted: Mapping[str, TopicSpec]) -> list[Topic]:
        found, self.just_created = self.describe(list(wanted))(), ()
        if missing := {name: spec for name, spec in wanted.items() if name not in found}:
            self.just_created = self.create(missing)
            partitions = sum(spec.partitions for spec in missing.values())
            found |= self._eventually(list(missing), TIMEOUT + partitions * _SECONDS_PER_PARTITION)
        if late := [name for name in wanted if name not in found]:
            raise KafkaUnreachable(f"The topic {late[0]} was created but has not appeared. Try again.")
        return [found[name] for name in wanted]

    def _eventually(self, names: Sequence[str], seconds: float) -> dict[str, Topic]:
        """A broker hears of a new topic a moment after the controller does.

        It waits for one topic at a time, since describing thousands again and again would slow the broker down.
        """
        found: dict[str, Topic] = {}
        while missing := [name for name in names if name not in found]:
            if not (first := eventually(lambda: self.describe(missing[:1])(), seconds)):
                break
            found |= first | self.describe(missing[1:])()
        return found


def _up_to(ends: Ends, consumed: Iterable[Message]) -> tuple[list[Message], set[int]]:
    """The records that lie before the ends, and the partitions whose end was reached."""
    records: list[Message] = []
    ended: set[int] = set()
    for message in consumed:
        error = message.error()
        if error and error.code() == KafkaError.GROUP_AUTHORIZATION_FAILED:
            continue  # The group is never joined, so it needs no ACL.
        if error and error.code() != KafkaError._PARTITION_EOF:
            raise KafkaException(error)
        partition, offset = message.partition() or 0, message.offset() or 0
        # The last offset is usually a marker that is never delivered, so the end shows
        # as an end-of-partition there. One before it is only the last stable offset.
        if offset >= ends[partition]:
            ended.add(partition)
        elif not error:
            records.append(message)
    return records, ended


def _next_count(messages: Sequence[Message]) -> int:
    """How many records to ask for next, going by the size of these."""
    size = sum(map(len, messages)) + 1
    fitting = len(messages) * _BYTES_PER_READ // size
    return max(1, min(_RECORDS_PER_READ, fitting))


def _more_partitions(was: Topic, now: Topic) -> Halt:
    return Halt(
        Reason.TOPIC,
        f"The topic {was.name} has {now.partitions} partitions in place of {was.partitions}, so a key's events would "
        "no longer be in order.",
        Advice("Delete it, then fill it again with ", RESET, "."),
    )
