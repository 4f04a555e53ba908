"""Gets schemas and their ids from a Schema Registry, and turns its failures into omnifeed's errors."""

from __future__ import annotations

import ssl
import weakref
from collections.abc import Callable, Mapping
from http import HTTPStatus
from typing import Any, TypeVar

import orjson
from confluent_kafka.schema_registry import Schema, SchemaRegistryClient
from confluent_kafka.schema_registry.error import SchemaRegistryError

from ....store.errors import Halt, Reason, UsageError
from ....store.login import Login
from ....store.remedies import RESET, Advice
from ...secrets import scrub
from ..format import Record
from ..registry_access import RegistryAccess, RegistryUnreachable
from .meanings import Conflict, find_conflict

T = TypeVar("T")

# The client would wait for ever. It retries once, for a connection that has gone stale, and the connector does the rest.
_DEFAULTS = {"timeout": "10", "max.retries": "1", "retries.wait.ms": "100"}
_NUMBERS = (
    "timeout",
    "max.retries",
    "retries.wait.ms",
    "retries.max.wait.ms",
    "cache.capacity",
    "cache.latest.ttl.sec",
)
_LAST_ID = (1 << 32) - 1  # A registry's ids are below 2^31.
_PASSING = (HTTPStatus.REQUEST_TIMEOUT, HTTPStatus.TOO_MANY_REQUESTS)


class Registry:
    def __init__(self, login: Login[Mapping[str, str]], access: RegistryAccess) -> None:
        self.url, self._login, self._access = scrub(login.value["url"]), login, access
        self._schemas: dict[int, Record | None] = {}
        self._unregistered = 0
        self._open_client()

    def _open_client(self) -> None:
        self._options = self._login.value
        config: dict[str, Any] = {**_DEFAULTS, **self._options}
        try:
            self._client = SchemaRegistryClient(
                config | {n: float(config[n]) for n in _NUMBERS if n in config}
            )
        except (ValueError, TypeError, OSError) as error:
            raise UsageError(
                scrub(f"schema_registry is not valid: {error}. Check its keys, and the files that they name.")
            ) from None
        self._close_client = weakref.finalize(self, self._client.close)

    def check(self) -> None:
        """Raises unless the registry answers and accepts the login."""
        if self._ask(lambda: self._client.get_subjects(limit=1)) is None:
            raise self._wrong_url()

    def schema(self, id: int) -> Record | None:
        """None if the registry has no Avro record of that id."""
        if id not in self._schemas:
            found = self._ask(lambda: self._client.get_schema(id)) if id < 1 << 31 else None
            self._schemas[id] = _parse(found) if found else None
        return self._schemas[id]

    def id_of(self, subject: str, schema: Record) -> int:
        """It looks the schema up first, so a login that may only read is enough once the schemas are there."""
        text = Schema(orjson.dumps(schema).decode(), "AVRO")
        found = self._ask(lambda: self._client.lookup_schema(subject, text), subject)
        id = found.schema_id if found else None
        if id is None:
            id = self._new_id(subject, schema, text)
        self._schemas[id] = schema
        return id

    def _new_id(self, subject: str, schema: Record, text: Schema) -> int:
        if self._access is RegistryAccess.LOOK_UP:
            raise RegistryUnreachable(
                f"The Schema Registry does not have a schema of {subject} yet. Try again."
            )
        earlier = [] if self._access is RegistryAccess.READ else self._versions(subject)
        if conflict := find_conflict(schema, earlier):
            raise _misread(subject, conflict)
        if self._access is RegistryAccess.REGISTER:
            id = self._ask(lambda: self._client.register_schema(subject, text), subject)
            if id is None:
                raise self._wrong_url()
            return id
        if earlier and self._ask(lambda: self._is_compatible(subject, text), subject) is False:
            raise self._refusal(subject, "it is incompatible with an earlier version", True)
        self._unregistered += 1
        return _LAST_ID + 1 - self._unregistered

    def _versions(self, subject: str) -> list[Record]:
        """The Avro records that the subject has. The client keeps each version that it has fetched."""
        numbers = self._ask(lambda: self._client.get_versions(subject), subject) or []
        versions = (self._version(subject, number) for number in numbers)
        return [schema for schema in versions if schema]

    def _version(self, subject: str, number: int) -> Record | None:
        found = self._ask(lambda: self._client.get_version(subject, number), subject)
        return _parse(found.schema) if found else None

    def _is_compatible(self, subject: str, schema: Schema) -> bool:
        """Asks as registering would, which under a transitive rule is against every version."""
        try:
            return self._client.test_compatibility_all_versions(subject, schema)
        except SchemaRegistryError as error:
            if error.http_status_code not in (HTTPStatus.NOT_FOUND, HTTPStatus.METHOD_NOT_ALLOWED):
                raise
        # Apicurio 2.3 tests against one version at a time.
        versions = self._client.get_versions(subject) if self._is_transitive(subject) else ["latest"]
        return all(self._client.test_compatibility(subject, schema, version) for version in versions)

    def _is_transitive(self, subject: str) -> bool:
        """Apicurio says NONE for a subject that has no rule of its own, and so follows the registry's."""
        rule = self._ask_once(lambda: self._client.get_compatibility(subject), subject)
        if rule in (None, "NONE"):
            rule = self._client.get_compatibility()
        return rule.endswith("_TRANSITIVE")

    def _ask(self, request: Callable[[], T], subject: str = "") -> T | None:
        """None for what the registry does not have."""
        try:
            return self._ask_once(request, subject)
        except (Halt, RegistryUnreachable):  # A token issuer's refusal cannot be told from its outage.
            if not self._login.renew(self._options):
                raise
        self._close_client()
        self._open_client()
        return self._ask_once(request, subject)

    def _ask_once(self, request: Callable[[], T], subject: str) -> T | None:
        try:
            return request()
        except SchemaRegistryError as error:
            if _is_absent(error):
                return None
            raise self._error_of_reply(error, subject) from None
        except Exception as error:  # The client lets through whatever its HTTP and OAuth libraries raise.
            raise self._error_of_connection(error) from None

    def _error_of_reply(self, error: SchemaRegistryError, subject: str) -> Halt | RegistryUnreachable:
        status = error.http_status_code
        said = scrub(str(error.error_message))[:500].rstrip(". ")
        if status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN):
            subjects = f"the subject {subject}" if subject else "the subjects of the data topics"
            return Halt(
                Reason.DENIED,
                f"The Schema Registry at {self.url} denied access (HTTP {status}). Set "
                "schema_registry.basic.auth.user.info to USER:PASSWORD of a login that may read and write "
                f"{subjects}.",
            )
        if status >= HTTPStatus.INTERNAL_SERVER_ERROR or status in _PASSING:
            return self._unreachable(f"HTTP {status}: {said}")
        if status < HTTPStatus.BAD_REQUEST or status == HTTPStatus.NOT_FOUND or not subject:
            return self._wrong_url()
        return self._refusal(subject, said, status == HTTPStatus.CONFLICT)

    def _error_of_connection(self, error: Exception) -> Halt | RegistryUnreachable:
        said = scrub(str(error)) or type(error).__name__
        if _is_untrusted(error):
            return Halt(
                Reason.DENIED,
                f"The certificate of the Schema Registry at {self.url} is not trusted ({said}). Set "
                "schema_registry.ssl.ca.location to the certificate of its authority.",
            )
        return self._unreachable(said)

    def _unreachable(self, cause: str) -> RegistryUnreachable:
        return RegistryUnreachable(
            f"The Schema Registry at {self.url} does not answer ({cause}). Check that it runs, and schema_registry.url."
        )

    def _wrong_url(self) -> RegistryUnreachable:
        return RegistryUnreachable(
            f"What answers at {self.url} is not a Schema Registry. Check schema_registry.url; that of Apicurio ends "
            "in a path such as /apis/ccompat/v6."
        )

    def _refusal(self, subject: str, cause: str, incompatible: bool) -> Halt:
        advice = (
            "If a column's type, the key, `vectors` or `lists` has changed, prepare the consumers, and then set "
            f"the subject's compatibility to NONE (in Confluent's registry, at {self.url}/config/{subject}). "
            "Otherwise leave the column out with select.exclude_properties, or give the connector another name."
            if incompatible
            else "Check the subject's mode and rules in the registry, or leave the table out with select.exclude_types."
        )
        return Halt(
            Reason.SCHEMA_CHANGE,
            f"The Schema Registry refuses a new schema for the subject {subject}: {cause}. "
            f"No record was written with it. {advice}",
        )


def _parse(found: Schema) -> Record | None:
    try:
        schema = orjson.loads(found.schema_str or "")
    except orjson.JSONDecodeError:
        return None
    return schema if isinstance(schema, dict) and "fields" in schema else None


def _misread(subject: str, conflict: Conflict) -> Halt:
    elsewhere = "publish to new topics, under another connector name."
    advice = Advice(f"To go on, {elsewhere}")
    if subject.endswith("-value"):
        advice = Advice(
            "To go on, rename the column in the source and run ",
            RESET,
            f", or leave it out with select.exclude_properties, or {elsewhere}",
            without_kafka="To go on, rename the column in the source, or leave it out with select.exclude_properties.",
        )
    return Halt(
        Reason.SCHEMA_CHANGE,
        f"The column {conflict.column} was {conflict.was} in the subject {subject}, and is now {conflict.now}. "
        "A Schema Registry does not see that change, and Avro's readers would take the older records' values for "
        "other ones. No record was written with it.",
        advice,
    )


def _is_absent(error: SchemaRegistryError) -> bool:
    """A 404 without one of the registry's error codes is from something else, such as a proxy in front of it."""
    from_registry = error.error_code not in (None, SchemaRegistryError.UNKNOWN)
    return error.http_status_code == HTTPStatus.NOT_FOUND and from_registry


def _is_untrusted(error: BaseException | None) -> bool:
    return error is not None and (
        isinstance(error, ssl.SSLCertVerificationError) or _is_untrusted(error.__cause__ or error.__context__)
    )
