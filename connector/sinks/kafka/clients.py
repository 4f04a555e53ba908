"""Makes librdkafka clients from the settings, and turns their failures into omnifeed's errors."""

from __future__ import annotations

import logging
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeVar

from confluent_kafka import Consumer, KafkaError, KafkaException, Producer
from confluent_kafka.admin import AdminClient

from ....store.errors import Halt, OmnifeedError, Reason, UsageError
from ...settings.model import Settings
from .errors import Fenced, KafkaUnreachable
from .waiting import retried

TIMEOUT = 10.0
_CONNECT = "connect"

_Client = TypeVar("_Client")
_LOGIN = (
    KafkaError._AUTHENTICATION,
    KafkaError.SASL_AUTHENTICATION_FAILED,
    KafkaError.UNSUPPORTED_SASL_MECHANISM,
)
_FORBIDDEN = (
    KafkaError.TOPIC_AUTHORIZATION_FAILED,
    KafkaError.GROUP_AUTHORIZATION_FAILED,
    KafkaError.CLUSTER_AUTHORIZATION_FAILED,
    KafkaError.TRANSACTIONAL_ID_AUTHORIZATION_FAILED,
)
_FENCED = (KafkaError._FENCED, KafkaError.PRODUCER_FENCED)
_REFUSED_SETTINGS = (
    KafkaError.INVALID_TRANSACTION_TIMEOUT,
    KafkaError.INVALID_CONFIG,
    KafkaError.INVALID_PARTITIONS,
    KafkaError.INVALID_REPLICATION_FACTOR,
)
_BROKEN_LOGIN = re.compile("transport failure|Timed out|destroyed")
_NO_TOKEN = "Failed to acquire SASL OAUTHBEARER token"
_TOKEN_REFUSED = re.compile(
    r"invalid_(client|grant|request|scope)|unauthorized_client|unsupported_grant|access_denied"
)
_CERTIFICATE_ALERT = re.compile("alert [a-z ]*(certificate|unknown ca)")

# librdkafka's own lines repeat what the errors say, for every broker and every attempt.
library_log = logging.getLogger("omnifeed.librdkafka")


class Clients:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.name = settings.connector
        self.transaction_ms = round(settings.kafka.transaction_seconds * 1000)
        self._brokers = settings.kafka.brokers
        self._trouble: KafkaError | None = None
        iam = settings.kafka.aws_msk_iam
        self._iam_settings = _msk_login(iam.region) if iam else dict
        self._login = settings.login("kafka.client")

    @property
    def renewals(self) -> int:
        """How often the login has been replaced. A client that was made before that must be replaced too."""
        return self._login.renewals

    def admin(self) -> AdminClient:
        """A client that has reached a broker. A refused login fails at once, not at a timeout."""
        options = self._login.value
        try:
            return self._connect()
        except Halt as halt:
            if halt.reason is not Reason.DENIED or not self._login.renew(options):
                raise
        return self._connect()

    def _connect(self) -> AdminClient:
        admin, self._trouble = self._make(AdminClient, {}, {}), None

        def may_pass(_: KafkaError) -> bool:
            admin.poll(0)  # This calls `_note` with the cause.
            return not _is_refusal(self._trouble)

        with self.trying(_CONNECT):
            retried(lambda: admin.list_topics(f"{self.name}.checkpoint", timeout=2), TIMEOUT, may_pass)
        return admin

    def producer(self, defaults: dict[str, Any], fixed: dict[str, Any]) -> Producer:
        return self._make(Producer, defaults, {"enable.idempotence": True, **fixed})

    def consumer(self, defaults: dict[str, Any] | None = None, *, committed: bool = True) -> Consumer:
        """A consumer for `assign`. It never joins its group."""
        quick = {"fetch.wait.max.ms": 10, "fetch.queue.backoff.ms": 10, "fetch.error.backoff.ms": 100}
        small = {"queued.max.messages.kbytes": 16_384, "fetch.max.bytes": 16 << 20}
        # A broker sends a whole batch however little is asked for, and by default librdkafka refuses one over 100 MB.
        whole = {"receive.message.max.bytes": 2**31 - 1}
        fixed = {
            "isolation.level": "read_committed" if committed else "read_uncommitted",
            "enable.auto.commit": False,
            "enable.partition.eof": True,
            "auto.offset.reset": "earliest",
        }
        # A client's limit on what it sends must not exceed its limit on what it fetches.
        fixed |= {"message.max.bytes": 1_000_000}
        return self._make(
            Consumer,
            {"group.id": f"{self.name}.omnifeed", **quick, **small, **whole, **(defaults or {})},
            fixed,
        )

    @contextmanager
    def trying(self, action: str) -> Iterator[None]:
        try:
            yield
        except KafkaException as error:
            raise self.translate(error, action) from error

    def translate(self, failure: KafkaException, action: str) -> OmnifeedError:
        error: KafkaError = failure.args[0]
        if error.code() in _FENCED:
            return Fenced(
                f"Another instance of {self.name} has taken over, or the transaction expired. Try again."
            )
        cause = error.str().removesuffix(".")
        if error.code() in _FORBIDDEN:
            return Halt(
                Reason.DENIED,
                f"Kafka does not allow omnifeed to {action}: {cause}. Grant the ACLs that docs/kafka.md lists.",
            )
        if error.code() in _REFUSED_SETTINGS:
            return UsageError(f"Kafka refused to {action}: {cause}. Check the settings under `kafka`.")
        # The error from `_note` explains only this failure, so it is cleared.
        trouble, self._trouble = error if _is_refusal(error) else self._trouble, None
        if trouble and _is_refusal(trouble) and (action == _CONNECT or not self._may_be_stale(trouble)):
            login = (
                "kafka.aws_msk_iam.region, the AWS credentials, and that their policy allows kafka-cluster:Connect"
                if self.settings.kafka.aws_msk_iam
                else "sasl.username, sasl.password and sasl.mechanism in kafka.client"
            )
            return Halt(
                Reason.DENIED,
                f"Kafka refused the login, so authentication failed: {trouble.str()}. Check {login}."
                if trouble.code() in _LOGIN
                else f"The TLS handshake with Kafka failed: {trouble.str()}. Check ssl.* in kafka.client.",
            )
        detail = f"{error.str()}{f' ({trouble.str()})' if trouble else ''}"
        return KafkaUnreachable(
            f"Cannot {action} with Kafka at {self._brokers}: {detail}. Check the brokers, then try again."
        )

    def _may_be_stale(self, refusal: KafkaError) -> bool:
        """Whether the refused client may have had an old login. The retry connects with a new one, which decides."""
        has_tokens = self.settings.kafka.aws_msk_iam is not None and refusal.code() in _LOGIN
        return has_tokens or self._login.is_renewable

    def _note(self, options: Mapping[str, str], error: KafkaError) -> None:
        """Hears of the errors of a client that was made with these options."""
        if _is_refusal(error):
            self._login.renew(options)  # An idle client learns of a refusal in no other way.
        if error.code() != KafkaError._ALL_BROKERS_DOWN and not _is_refusal(self._trouble):
            self._trouble = error

    def _make(
        self, kind: Callable[[dict[str, Any]], _Client], defaults: dict[str, Any], fixed: dict[str, Any]
    ) -> _Client:
        common = {
            "client.id": f"omnifeed-{self.name}",
            "allow.auto.create.topics": False,
            "reconnect.backoff.ms": 20,  # A new client waits half of this before it first connects.
            "reconnect.backoff.max.ms": 2000,
            "retry.backoff.ms": 10,
            "socket.nagle.disable": True,
            "socket.keepalive.enable": True,
            "enable.metrics.push": False,
            **self._iam_settings(),
        }
        options = self._login.value
        own = {
            "bootstrap.servers": self._brokers,
            "logger": library_log,
            "error_cb": partial(self._note, options),
        }
        try:
            return kind({**common, **defaults, **options, **own, **fixed})
        except (KafkaException, ValueError, TypeError) as error:
            if isinstance(error, KafkaException) and error.args[0].code() in _LOGIN:
                raise KafkaUnreachable(f"Cannot log in to Kafka: {error.args[0].str()}. Try again.") from None
            text = error.args[0].str() if isinstance(error, KafkaException) else str(error)
            raise UsageError(
                f"The setting kafka.client is wrong: {text}. See librdkafka's configuration."
            ) from None


def _msk_login(region: str) -> Callable[[], dict[str, Any]]:
    try:
        from .msk_iam import MskIam
    except ImportError as error:
        raise UsageError(
            f"kafka.aws_msk_iam needs more packages ({error}). Run `pip install 'omnifeed[msk]'`."
        ) from error
    return MskIam(region).client_settings


def _is_refusal(error: KafkaError | None) -> bool:
    if error is None:
        return False
    code, text = error.code(), error.str()
    if code in _LOGIN:
        # A token issuer that is down gives this code too, as does a broker that dies during a login.
        return bool(_TOKEN_REFUSED.search(text)) if _NO_TOKEN in text else not _BROKEN_LOGIN.search(text)
    if code == KafkaError._TRANSPORT:
        # Under TLS 1.3, the broker checks the client's certificate after the client has finished its handshake.
        return bool(_CERTIFICATE_ALERT.search(text))
    return code == KafkaError._SSL and ("certificate" in text or bool(_CERTIFICATE_ALERT.search(text)))
