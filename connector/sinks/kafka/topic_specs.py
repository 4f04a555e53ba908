"""The partitions and settings with which each kind of topic is created. docs/records.md lists them."""

from collections.abc import Mapping
from dataclasses import dataclass

from ...catalog.routes import BRANCH_TOPICS
from ...formats import dead_letters
from ...settings.model import UNSET, Settings

SHARDS = "shards"  # The last part of the name of the topic that holds the progress of shards.

_DAY = 86_400_000
_COMPACT = {"cleanup.policy": "compact"}
_DELETE = {"cleanup.policy": "delete"}
FOR_EVER = _DELETE | {"retention.ms": "-1", "retention.bytes": "-1"}
_TWO_WEEKS = {"retention.ms": str(14 * _DAY)}
_EVERY_CHANGE = "compaction would remove a branch's changes"
_RECENT_EVENTS = {"min.compaction.lag.ms": str(7 * _DAY), "delete.retention.ms": str(7 * _DAY)}
# Kafka compacts only closed segments, so small ones keep a start quick. Confluent Cloud refuses any under 50 MiB.
_SMALL_SEGMENTS = {"segment.ms": str(_DAY), "segment.bytes": str(64 << 20)}
# Retention and size settings. In `topic_config` their values apply to data topics only, and not to the connector's own.
_KEEPING = (
    "cleanup.",
    "retention.",
    "compaction.",
    "segment.",
    "max.message.bytes",
    "min.cleanable.",
    "remote.",
)


@dataclass(frozen=True)
class TopicSpec:
    partitions: int
    needed: Mapping[str, str]  # These are never left out.
    need: str  # Why they are needed, and what a user can do without them.
    tuning: Mapping[str, str]  # omnifeed's defaults, less those that the user has unset.
    chosen: Mapping[str, str]  # From `kafka.topic_config`.

    @property
    def config(self) -> dict[str, str]:
        return {**self.tuning, **self.chosen, **self.needed}


class TopicSpecs:
    def __init__(self, settings: Settings) -> None:
        self._given = settings.kafka.topic_config
        chosen = {key: value for key, value in self._given.items() if value != UNSET}
        self.data = self._spec(
            settings.topic_partitions,
            {} if "cleanup.policy" in chosen else _COMPACT,
            "Kafka would otherwise delete the rows that have not changed lately. If your consumers do not need those, "
            "set cleanup.policy to delete in kafka.topic_config",
            _RECENT_EVENTS,
            chosen,
        )
        self.keyless = self._spec(
            settings.topic_partitions,
            FOR_EVER,
            "the rows of a table without a key are counted from all of its records. A table that has a key in "
            "source.key needs no such topic",
            {},
            chosen,
        )
        shared = _for_every_topic(chosen)
        sizes = {key: value for key, value in chosen.items() if key == "max.message.bytes"}
        self.log = self._spec(settings.topic_partitions, _DELETE, _EVERY_CHANGE, _TWO_WEEKS, shared | sizes)
        #: The connector's own topics, by the last part of their names.
        self.own = {
            suffix: self._spec(1, needed, need, tuning, shared)
            for suffix, (needed, need, tuning) in _own_topics(settings).items()
        }
        self.shards = self._spec(
            1, _COMPACT, "Kafka could otherwise delete a shard's progress", _SMALL_SEGMENTS, shared
        )
        if settings.snapshot.shards > 1:
            self.own[SHARDS] = self.shards

    def of_data(self, *, keyless: bool) -> TopicSpec:
        return self.keyless if keyless else self.data

    def _spec(
        self,
        partitions: int,
        needed: Mapping[str, str],
        need: str,
        tuning: Mapping[str, str],
        chosen: Mapping[str, str],
    ) -> TopicSpec:
        kept = {key: value for key, value in tuning.items() if self._given.get(key) != UNSET}
        return TopicSpec(partitions, needed, need, kept, chosen)


def _for_every_topic(chosen: Mapping[str, str]) -> dict[str, str]:
    """The user's settings, less those that say what a data topic keeps."""
    return {key: value for key, value in chosen.items() if not any(part in key for part in _KEEPING)}


def _own_topics(settings: Settings) -> dict[str, tuple[dict[str, str], str, dict[str, str]]]:
    """The `needed`, `need` and `tuning` of each of the connector's own topics, apart from that of the shards."""
    history = (
        "`verify` and `reset` read a type's earlier columns and names from it. If no topic can be kept for ever, "
        "create it yourself with the longest retention"
    )
    own = {
        "checkpoint": (_COMPACT, "Kafka could otherwise delete the checkpoint", _SMALL_SEGMENTS),
        "control": (_COMPACT, "Kafka could otherwise delete a waiting request", _SMALL_SEGMENTS),
        "schema": (FOR_EVER, history, {}),
        "transaction": (_DELETE, "compaction would remove markers", _TWO_WEEKS),
    }
    if settings.on_bad_row == "dead_letter":
        need = "`verify` reads every dead letter. With `on_bad_row: stop` there is no such topic"
        own[dead_letters.TOPIC] = (FOR_EVER, need, {})
    if settings.source.branches:
        own |= dict.fromkeys(BRANCH_TOPICS, (_DELETE, _EVERY_CHANGE, _TWO_WEEKS))
    return own
