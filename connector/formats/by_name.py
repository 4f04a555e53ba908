"""The record formats by name. Each is an envelope and a serializer."""

from collections.abc import Callable
from typing import NamedTuple

from ...store.errors import UsageError
from ..settings.model import Settings
from .connect import ConnectJson
from .connect_schemas import TypeMapping
from .debezium import Debezium
from .format import Format, Serializer
from .json_serializer import Json
from .omnigraph import Omnigraph
from .registry_access import RegistryAccess
from .upsert import Upsert


def type_mapping(settings: Settings) -> TypeMapping:
    return TypeMapping(double_vectors=settings.vectors == "double", json_lists=settings.lists == "json")


def _json(settings: Settings, access: RegistryAccess) -> Serializer:
    return Json()


def _connect_json(settings: Settings, access: RegistryAccess) -> Serializer:
    return ConnectJson(type_mapping(settings))


def _avro(settings: Settings, access: RegistryAccess) -> Serializer:
    if "url" not in settings.schema_registry:
        raise UsageError(
            f"The {settings.format} format needs a Schema Registry. Set schema_registry.url, such as "
            "https://registry:8081."
        )
    try:
        from .avro.registry import Registry
        from .avro.serializer import Avro
    except ImportError as error:
        raise UsageError(
            f"The {settings.format} format needs more packages ({error}). Run `pip install 'omnifeed[avro]'`."
        ) from error
    return Avro(Registry(settings.login("schema_registry"), access), type_mapping(settings))


class Parts(NamedTuple):
    envelope: type[Format]
    serializer: Callable[[Settings, RegistryAccess], Serializer]
    printed_as: str | None = None  # For a binary format, the text format that has the same envelope.


FORMATS = {
    "debezium": Parts(Debezium, _json),
    "debezium-schema": Parts(Debezium, _connect_json),
    "debezium-avro": Parts(Debezium, _avro, printed_as="debezium"),
    "upsert": Parts(Upsert, _json),
    "upsert-avro": Parts(Upsert, _avro, printed_as="upsert"),
    "omnigraph": Parts(Omnigraph, _json),
}


def open_format(settings: Settings, access: RegistryAccess = RegistryAccess.REGISTER) -> Format:
    """Refuses settings with which the format cannot work. It makes no request."""
    parts = FORMATS[settings.format]
    return parts.envelope(parts.serializer(settings, access), settings.format)
