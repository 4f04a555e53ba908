"""Every setting, with its type and default. docs/settings.md describes them."""

from __future__ import annotations

import re
from collections.abc import Collection
from operator import attrgetter
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    AwareDatetime,
    BaseModel,
    ConfigDict,
    Field,
    SecretStr,
    field_validator,
    model_validator,
)

from ...store.errors import UsageError
from ...store.login import Login
from ...store.model import MAIN, Source, tidy_branch
from ...store.open import SourceOptions, is_pattern, name_of_many, open_with, source_name
from ...store.storage import normalize
from .include_values import AggregateCall, OrderTerm
from .values import (
    DEFAULT_TOPIC,
    DEFAULT_TOPIC_OF_MANY,
    Brokers,
    Condition,
    Listed,
    Listen,
    Names,
    Options,
    RayAddress,
    RegistryOptions,
    Seconds,
    Secret,
    Start,
    Text,
    TopicTemplate,
    Word,
)

MAX_VIEWS = 100
MAX_INCLUDES = 100
UNSET = "unset"  # In `kafka.topic_config`, this value leaves a setting to the brokers.
MAX_WORKERS = 256
# One connector cannot feed more workers than this, and each job under way holds a batch in its memory.
MOST_AHEAD = 8
_NAME = re.compile(r"[A-Za-z0-9_-]{1,100}")
_FIELD_NAME = re.compile(r"[A-Za-z][A-Za-z0-9_]{0,99}(?<!_)")

# Exactly-once delivery depends on these client settings, so a user may set only the values listed.
_FIXED_CLIENT_SETTINGS: dict[str, tuple[str, ...]] = {
    "transactional.id": (),
    "enable.idempotence": ("true",),
    "acks": ("all", "-1"),
    "request.required.acks": ("all", "-1"),
    "partitioner": ("murmur2_random", "murmur2"),
    "isolation.level": ("read_committed",),
    "enable.auto.commit": ("false",),
    "auto.offset.reset": (),
    "enable.partition.eof": (),
    "allow.auto.create.topics": ("false",),
    "delivery.report.only.error": ("true",),
    "test.mock.num.brokers": (),
}
_NUMERIC_CLIENT_SETTINGS = ("message.max.bytes", "transaction.timeout.ms", "batch.size")
# The values of these client settings that go together with `kafka.aws_msk_iam`.
_IAM_CLIENT_SETTINGS: dict[str, tuple[str, ...]] = {
    "security.protocol": ("sasl_ssl", "sasl_plaintext"),
    "sasl.mechanism": ("oauthbearer",),
    "sasl.mechanisms": ("oauthbearer",),
    "sasl.oauthbearer.method": ("default",),
    "sasl.username": (),
    "sasl.password": (),
}


class Section(BaseModel):
    model_config = ConfigDict(
        frozen=True, extra="forbid", coerce_numbers_to_str=True, hide_input_in_errors=True
    )


def _tidy_patterns(patterns: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(map(tidy_branch, patterns))


class SourceSettings(Section):
    uri: Text | None = None
    branch: Annotated[str, AfterValidator(tidy_branch)] = MAIN
    branches: Annotated[Names, AfterValidator(_tidy_patterns)] = ()
    key: Names | dict[str, Names] = ()
    storage_options: Options = Field(default={}, repr=False)
    token: Secret | None = None
    ca_file: Text | None = None
    timeout: Seconds = 30.0


class Select(Section):
    types: Names = ()
    exclude_types: Names = ()
    where: dict[str, Condition] = {}
    properties: Names = ()
    exclude_properties: Names = ()
    mask: Names = ()
    hash: Names = ()
    hash_key: Secret | None = None
    #: By table: up to this time, its columns are what their names say, even where its files cannot show that.
    reviewed: dict[str, AwareDatetime] = {}
    ops: Annotated[frozenset[Annotated[Literal["insert", "update", "delete"], Word]], Listed] = frozenset(
        {"insert", "update", "delete"}
    )

    @model_validator(mode="after")
    def _hash_has_key(self) -> Self:
        if self.hash and self.hash_key is None:
            raise ValueError("`hash` needs `hash_key`; set it to a long random secret, such as ${HASH_KEY}")
        return self

    @property
    def hash_key_bytes(self) -> bytes:
        return self.hash_key.get_secret_value().encode() if self.hash_key else b""


_Path = Annotated[Names, Field(min_length=1, max_length=3)]


class IncludeSettings(Section):
    path: _Path
    where: Condition | None = None
    order_by: Annotated[tuple[OrderTerm, ...], Listed] = ()
    limit: Annotated[int, Field(ge=1, lt=1 << 31)] | None = None
    aggregate: AggregateCall | None = None


class ViewSettings(Section):
    path: _Path = ()
    root: Text | None = None
    include: Annotated[dict[str, IncludeSettings], Field(max_length=MAX_INCLUDES)] = {}
    properties: Names | None = None

    @field_validator("include")
    @classmethod
    def _legal_names(cls, include: dict[str, IncludeSettings]) -> dict[str, IncludeSettings]:
        for name in include:
            if name == "id" or not _FIELD_NAME.fullmatch(name):
                raise ValueError(
                    f"{name[:100]!r} cannot name a field. Use any name but `id` that has up to 100 letters, digits and "
                    "`_`, starts with a letter, and does not end with `_`"
                )
        return include

    @model_validator(mode="after")
    def _is_of_one_kind(self) -> Self:
        if bool(self.path) == (self.root is not None):
            raise ValueError("give either a `path`, for a row per walk, or a `root`, for a document per node")
        if self.include and self.path:
            raise ValueError("`include` is for documents; write `root: TYPE` in place of `path`")
        return self


class AwsMskIam(Section):
    region: Annotated[str, Word, Field(validate_default=True)] = ""

    @field_validator("region")
    @classmethod
    def _is_a_region(cls, region: str) -> str:
        if not re.fullmatch(r"[a-z]+(-[a-z]+)+-[0-9]+", region):
            raise ValueError("write the cluster's AWS region, such as us-east-1")
        return region


class KafkaSettings(Section):
    brokers: Brokers = "localhost:9092"
    topic: TopicTemplate = DEFAULT_TOPIC
    partition_by: dict[str, Names] = {}
    partitions: Annotated[int, Field(ge=1, le=10_000)] = 6
    replication_factor: Annotated[int, Field(ge=1, le=100)] | None = None
    topic_config: Options = {}
    max_transaction_events: Annotated[int, Field(ge=1)] = 100_000
    tombstones: bool = True
    client: Options = Field(default={}, repr=False)
    aws_msk_iam: AwsMskIam | None = None

    @field_validator("topic_config")
    @classmethod
    def _keeps_cleanup_policy(cls, config: dict[str, str]) -> dict[str, str]:
        config = {key: UNSET if value.strip().lower() == UNSET else value for key, value in config.items()}
        if config.get("cleanup.policy") == UNSET:
            raise ValueError(
                "cleanup.policy cannot be unset, since the brokers' default could delete rows and the checkpoint; "
                "remove it, or give it a value for the data topics"
            )
        return config

    @model_validator(mode="after")
    def _has_one_login(self) -> Self:
        for name, value in self.client.items() if self.aws_msk_iam else ():
            if value.lower() not in _IAM_CLIENT_SETTINGS.get(name, (value.lower(),)):
                raise ValueError(f"aws_msk_iam sets up the login itself; remove {name} from kafka.client")
        return self

    @field_validator("client")
    @classmethod
    def _keeps_exactly_once(cls, client: dict[str, str]) -> dict[str, str]:
        for name, value in client.items():
            bare = name.removeprefix("topic.")
            if bare in ("bootstrap.servers", "metadata.broker.list"):
                raise ValueError(f"remove {name}, and set kafka.brokers instead")
            if value.lower() not in _FIXED_CLIENT_SETTINGS.get(bare, (value.lower(),)):
                raise ValueError(f"this value of {name} would break exactly-once delivery; remove it")
            if name in _NUMERIC_CLIENT_SETTINGS and not value.isdecimal():
                raise ValueError(f"{name} must be a whole number")
        return client

    @property
    def transaction_seconds(self) -> float:
        return int(self.client.get("transaction.timeout.ms", 60_000)) / 1000


class MetricsSettings(Section):
    listen: Listen = "127.0.0.1:9464"


class SnapshotSettings(Section):
    order: Annotated[Literal["key", "storage"], Word] = "key"
    shards: Annotated[int, Field(ge=1, le=MAX_WORKERS)] = 1
    incremental: bool = False

    @model_validator(mode="after")
    def _shards_are_in_storage_order(self) -> Self:
        if self.shards > 1 and self.order == "key":
            if "order" in self.model_fields_set:
                raise ValueError("shards are published in storage order; remove `order: key` or `shards`")
            object.__setattr__(self, "order", "storage")  # The model is frozen.
        return self


class RaySettings(Section):
    address: RayAddress = None


class Settings(Section):
    name: Text | None = None
    source: SourceSettings = SourceSettings()
    start: Start = "snapshot"
    snapshot: SnapshotSettings = SnapshotSettings()
    workers: Annotated[int, Field(ge=1, le=MAX_WORKERS)] = 1
    ray: RaySettings = RaySettings()
    poll_interval: Seconds | None = None
    strategy: Annotated[Literal["auto", "full"], Word] = "auto"
    format: Annotated[
        Literal["debezium", "debezium-schema", "debezium-avro", "upsert", "upsert-avro", "omnigraph"], Word
    ] = "debezium"
    schema_registry: RegistryOptions = Field(default={}, repr=False)
    vectors: Annotated[Literal["float", "double"], Word] = "float"
    lists: Annotated[Literal["array", "json"], Word] = "array"
    blobs: Annotated[Literal["inline", "reference"], Word] = "inline"
    select: Select = Select()
    views: Annotated[dict[str, ViewSettings], Field(max_length=MAX_VIEWS)] = {}
    on_gap: Annotated[Literal["stop", "resnapshot", "diff"], Word] = "stop"
    on_schema_change: Annotated[Literal["auto", "announce", "resnapshot", "stop"], Word] = "auto"
    on_oversized: Annotated[Literal["stop", "omit"], Word] = "stop"
    on_duplicate_key: Annotated[Literal["stop", "keep_one", "unchecked"], Word] = "stop"
    on_bad_row: Annotated[Literal["stop", "dead_letter"], Word] = "stop"
    on_halt: Annotated[Literal["exit", "hold"], Word] = "exit"
    takeover_after: Seconds = 60.0
    kafka: KafkaSettings = KafkaSettings()
    metrics: MetricsSettings = MetricsSettings()
    _logins: dict[str, Login[Any]] = {}
    _patterns: dict[str, bool] = {}  # In object storage, it takes a request to tell.
    _views_left_out: frozenset[str] = frozenset()
    _key_is_optional: bool = False
    _key_is_required: bool = False

    @field_validator("name")
    @classmethod
    def _legal_name(cls, name: str | None) -> str | None:
        if name is not None and not _NAME.fullmatch(name):
            raise ValueError("use up to 100 letters, digits, `_` and `-`")
        return name

    @model_validator(mode="after")
    def _upsert_has_tombstones(self) -> Self:
        if self.format.startswith("upsert") and not self.kafka.tombstones:
            raise ValueError(
                f"the {self.format} format needs tombstones to publish deletes; remove kafka.tombstones"
            )
        return self

    @model_validator(mode="after")
    def _ray_runs_every_shard(self) -> Self:
        if self.ray.address and "workers" not in self.model_fields_set:
            object.__setattr__(self, "workers", max(self.snapshot.shards, MOST_AHEAD))  # The model is frozen.
        return self

    @property
    def uri(self) -> str:
        if not self.source.uri:
            raise UsageError("No source was given. Pass its path or URI, or set source.uri in the settings.")
        return normalize(self.source.uri)

    @property
    def has_many_sources(self) -> bool:
        if "*" not in (self.source.uri or ""):
            return False
        if self.uri not in self._patterns:
            self._patterns[self.uri] = is_pattern(self.uri, self._source_options())
        return self._patterns[self.uri]

    @property
    def connector(self) -> str:
        """The connector's name. It defaults to the source's name, plus the branch if that is not main."""
        if self.name:
            return self.name
        branch = "" if self.source.branch == MAIN else f"-{self.source.branch}"
        source = name_of_many(self.uri) if self.has_many_sources else source_name(self.uri)
        return re.sub(r"[^A-Za-z0-9_-]", "_", source + branch)[:100] or "omnifeed"

    @property
    def topic_template(self) -> str:
        """`kafka.topic` with the connector's name filled in, and the source's if there is just one."""
        template = self.kafka.topic if "topic" in self.kafka.model_fields_set else self.default_topic
        if "{source}" in template and self.source.uri and not self.has_many_sources:
            template = template.replace("{source}", re.sub(r"[^A-Za-z0-9_.-]", "_", source_name(self.uri)))
        return template.replace("{name}", self.connector)

    @property
    def default_topic(self) -> str:
        return DEFAULT_TOPIC_OF_MANY if self.has_many_sources else DEFAULT_TOPIC

    @property
    def topic_partitions(self) -> int:
        """Of each data topic. Where every source has topics of its own, they are small and many."""
        is_chosen = "partitions" in self.kafka.model_fields_set
        has_own_topics = self.has_many_sources and "{source}" in self.topic_template
        return 1 if has_own_topics and not is_chosen else self.kafka.partitions

    @property
    def poll_seconds(self) -> float:
        return self.poll_interval or (1.0 if "://" in self.uri else 0.1)

    def with_views(self, names: Collection[str]) -> Self:
        """Without the other views. Rules may still name those."""
        settings = self.model_copy(update={"views": {name: self.views[name] for name in names}})
        settings._views_left_out = self.view_names.difference(names)
        return settings

    @property
    def view_names(self) -> frozenset[str]:
        """Of all the views that were defined."""
        return self._views_left_out.union(self.views)

    def with_optional_key(self) -> Self:
        """For the commands that leave nothing in Kafka. They read a table without a key if it has none."""
        settings = self.model_copy()
        settings._key_is_optional = True
        return settings

    def login(self, key: str) -> Login[Any]:
        """The credentials in a setting such as `kafka.client`. Those that come from files can be renewed."""
        if key in self._logins:
            return self._logins[key]
        value = attrgetter(key)(self)
        return Login(value.get_secret_value() if isinstance(value, SecretStr) else value)

    def with_logins(self, logins: dict[str, Login[Any]]) -> Self:
        settings = self.model_copy()
        settings._logins = logins
        return settings

    def with_required_key(self) -> Self:
        """For a subscriber, whose program expects keys. It is refused a table that would have to go without one."""
        settings = self.model_copy()
        settings._key_is_required = True
        return settings

    @property
    def requires_key(self) -> bool:
        return self._key_is_required

    @property
    def holds_tables(self) -> bool:
        """Whether `run` goes on with a folder's other tables when one halts. Only `on_halt: exit` prevents that."""
        return self.on_halt == "hold" or "on_halt" not in self.model_fields_set

    def open_source(self) -> Source:
        return open_with(self.uri, self._source_options())

    def _source_options(self) -> SourceOptions:
        source = self.source
        return SourceOptions(
            branch=source.branch,
            key=source.key,
            key_is_optional=self._key_is_optional,
            storage_options=self.login("source.storage_options"),
            token=self.login("source.token"),
            ca_file=source.ca_file,
            timeout=source.timeout,
            needs_type_ids=self.format == "omnigraph",
        )
