"""Reads the recordings, and moves records between them and Kafka. README.md describes what they hold."""

import json
import lzma
import re
import time
import zlib
from base64 import urlsafe_b64decode, urlsafe_b64encode
from contextlib import ExitStack
from functools import cache

from confluent_kafka import KafkaException, Producer, TopicCollection
from confluent_kafka.admin import ConfigResource, ConfigSource, NewTopic

from tests.compat.format_2 import ROOT, sealed
from tests.compat.tables import FOLDER
from tests.support.checkpoints import Checkpoints
from tests.support.kafka import admin, read_topics
from tests.support.registry import StandInRegistry

POSITIONS = FOLDER.with_name("positions")
OWN_TOPICS = ("checkpoint", "control", "schema", "transaction")
OPTIONAL_TOPICS = ("dead-letter", "shards", "branches", "branch-schema", "branch-transaction")

# What stands in a recording for the values that differ from run to run.
NAME, CLOCK, VERSION, SCRATCH = "CONNECTOR", 1_000_000_000_000, "VERSION", "/SCRATCH"


@cache
def recordings():
    """{(release, scenario): its recording}."""
    return {
        (path.parent.name, path.name.removesuffix(".json.xz")): json.loads(lzma.decompress(path.read_bytes()))
        for path in sorted(FOLDER.glob("*/*.json.xz"))
    }


def recorded_checkpoints():
    """Every distinct checkpoint of format 1, as the bytes of its Kafka record."""
    stored = (each for recording in recordings().values() for each in recording["checkpoints"])
    return [text.encode() for text in dict.fromkeys(each for each in stored if isinstance(each, str))]


def checkpoints_of(recording):
    """Each checkpoint as {key: text}, which is what a compacted topic keeps of it."""
    latest, found = {}, []
    for written in recording["checkpoints"]:
        latest |= {ROOT: written} if isinstance(written, str) else written
        found.append({key: text for key, text in latest.items() if text})
    return found


def relocated(position, old, new):
    """A position or state file whose source lies in another folder. Nothing else in it changes."""

    def repacked(found):
        lines = zlib.decompress(urlsafe_b64decode(found[1])).replace(str(old).encode(), str(new).encode())
        body = urlsafe_b64encode(zlib.compress(lines))
        return f"{zlib.crc32(body):08x}:{body.decode()}"

    return re.sub(r"[0-9a-f]{8}:([\w=-]+)", repacked, position)


def is_compared(partition):
    """The topics that only omnifeed reads may be written at other moments, and in other ways."""
    return not partition.startswith(("checkpoint/", "control/", "shards/"))


def now_ms():
    return time.time_ns() // 1_000_000


class Topics(ExitStack):
    """One connector's topics. Make it before the connector runs, since it tells clocks by their value.

    A record is [key, value, headers] as text, and a partition is named as in `node.Person/0`. `scratch` is the
    folder that holds the sources. Leaving the context stops the schema registry, if one was needed.
    """

    def __init__(self, brokers, name, scratch=SCRATCH):
        super().__init__()
        self.brokers, self.name, self._since = brokers, name, now_ms()
        self._scratch, self._registry = str(scratch), None

    def settings(self, scenario, step):
        """All that a step's command needs, other than the source."""
        settings = scenario.settings(step) | {"kafka.brokers": self.brokers, "name": self.name}
        if settings.get("format", "").endswith("avro"):
            settings["schema_registry.url"] = self._started_registry().url
        return settings

    def schemas(self):
        """[subject, schema] in the order of their ids."""
        if self._registry is None:
            return []
        subjects = {id: subject for subject, ids in self._registry.subjects.items() for id in ids}
        return [
            [text.replace(self.name, NAME) for text in (subjects[id], schema)]
            for id, schema in self._registry.schemas.items()
        ]

    def read(self):
        """{partition: [(timestamp, record)]} as a `read_committed` consumer sees them."""
        topics = read_topics(self.brokers, f"{self.name}.")
        ids, until = self._ids(topics), now_ms()

        def clock(found):
            return f'"{found[1]}":{CLOCK}' if self._since <= int(found[2]) <= until else found[0]

        def spell(data):
            if data is None:
                return None
            text = re.sub(r'"(ts_ms|resumed_ms)":(\d+)', clock, data.decode(errors="surrogateescape"))
            text = re.sub(r'(?<="version":")[^"]+(?=","connector":"omnifeed")', VERSION, text)
            for placeholder, id in ids.items():
                text = text.replace(id, placeholder)
            return text.replace(self._scratch, SCRATCH).replace(self.name, NAME)

        partitions = {}
        for topic, records in topics.items():
            for r in records:
                record = [spell(r.key), spell(r.value), [[k, spell(v)] for k, v in r.headers.items()]]
                partition = f"{topic.removeprefix(f'{self.name}.')}/{r.partition}"
                partitions.setdefault(partition, []).append((r.timestamp_ms, record))
        return partitions

    def outcome(self, skip=None):
        """The records that consumers see, after `skip[partition]` of them, and the last checkpoint."""
        partitions = self.read()
        records = {
            partition: rest
            for partition, timed in partitions.items()
            if is_compared(partition)
            and (rest := [record for _, record in timed[(skip or {}).get(partition, 0) :]])
        }
        stored = Checkpoints((key, value) for _, (key, value, _) in partitions["checkpoint/0"])
        return {"records": records, "checkpoint": stored.all[-1]}

    def configs(self):
        """{topic: the settings that it was made with}."""
        client = admin(self.brokers)
        names = [name for name in client.list_topics(timeout=60).topics if name.startswith(f"{self.name}.")]
        found = client.describe_configs([ConfigResource("topic", name) for name in names])
        return {
            topic.name.removeprefix(f"{self.name}."): {
                key: entry.value
                for key, entry in answer.result().items()
                if ConfigSource(entry.source) is ConfigSource.DYNAMIC_TOPIC_CONFIG
            }
            for topic, answer in found.items()
        }

    def plant(self, recording, crash):
        """Makes the topics as the crash left them."""
        counts = {
            topic: 1 if topic in OPTIONAL_TOPICS else recording["partitions"] for topic in crash["topics"]
        }
        new = [
            NewTopic(f"{self.name}.{topic}", count, 1, config=_config(recording, topic))
            for topic, count in (counts | dict.fromkeys(OWN_TOPICS, 1)).items()
        ]
        client = admin(self.brokers)
        for made in client.create_topics(new).values():
            made.result()
        ids = self._ids([topic.topic for topic in new])

        def spell(text):
            for placeholder, id in ids.items():
                text = text and text.replace(placeholder, id)
            return text and text.replace(NAME, self.name).replace(SCRATCH, self._scratch)

        def data(text):
            return text and spell(text).encode(errors="surrogateescape")

        for subject, schema in crash.get("schemas", ()):
            self._started_registry().answer(["subjects", spell(subject), "versions"], spell(schema))
        held = {partition: recording["records"][partition][:n] for partition, n in crash["held"].items()}
        for partition, records in crash.get("of_shards", {}).items():
            held[partition] = held.get(partition, []) + records
        held["control/0"] = crash["requests"]
        stored = checkpoints_of(recording)[crash["checkpoint"]]
        stored = sealed({key: spell(text) for key, text in stored.items()})
        held["checkpoint/0"] = [[key, text, []] for key, text in stored.items()]
        producer = self._producer()
        for partition, records in held.items():
            topic, number = partition.split("/")
            for key, value, headers in records:
                where = {"partition": int(number), "headers": list(map(tuple, headers))}
                producer.produce(f"{self.name}.{topic}", data(value), data(key), **where)
        assert producer.flush(60) == 0

    def damage(self, keys):
        """Deletes these (topic, key) pairs behind the connector's back."""
        if keys:
            producer = self._producer()
            for topic, key in keys:
                producer.produce(f"{self.name}.{topic}", None, key)
            assert producer.flush(60) == 0

    def _started_registry(self):
        if self._registry is None:
            self._registry = self.enter_context(StandInRegistry())
        return self._registry

    def _producer(self):
        def delivered(error, _):
            assert error is None, error

        return Producer(
            {
                "bootstrap.servers": self.brokers,
                "partitioner": "murmur2",
                "max.in.flight": 1,  # A new partition can refuse the first batch, and order matters.
                "on_delivery": delivered,
            }
        )

    def _ids(self, topics):
        """{placeholder: Kafka's id} of these topics."""
        client, deadline = admin(self.brokers), time.monotonic() + 30
        while True:
            try:
                found = client.describe_topics(TopicCollection(list(topics)))
                return {
                    f"<id of {topic.removeprefix(f'{self.name}.')}>": str(answer.result().topic_id)
                    for topic, answer in found.items()
                }
            except KafkaException:  # The broker hears of a new topic a moment after the controller.
                if time.monotonic() > deadline:
                    raise
                time.sleep(0.02)


def planted(crash):
    """How many records each partition has before the connector resumes."""
    counts = dict(crash["held"])
    for partition, records in crash.get("of_shards", {}).items():
        counts[partition] = counts.get(partition, 0) + len(records)
    return counts


def _config(recording, topic):
    if "configs" in recording:
        return recording["configs"][topic]
    return {"cleanup.policy": "delete" if topic in ("schema", "transaction") else "compact"}
