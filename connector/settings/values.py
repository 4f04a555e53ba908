"""The types of the settings' values: durations, lists, addresses, secrets and client options."""

import re
from datetime import timedelta
from typing import Annotated, Any
from urllib.parse import unquote

from pydantic import AfterValidator, BeforeValidator, SecretStr

from ...store.filters import check_syntax
from ...store.times import EXAMPLES, parse_time, spelled
from ..secrets import keep_secret

_SECONDS = {"ms": 0.001, "s": 1, "sec": 1, "m": 60, "min": 60, "h": 3600, "": 1}
_ADDRESS = re.compile(r"(?:\[(?P<v6>[^\]]+)\]|(?P<host>[^\s:/]*)):(?P<port>[0-9]{1,5})")
STARTS = "snapshot, beginning, now, after:<commit> or since:<time>"
DEFAULT_TOPIC = "{name}.{kind}.{type}"
DEFAULT_TOPIC_OF_MANY = "{name}.{source}.{kind}.{type}"
_PLACEHOLDER = re.compile(r"\{\s*(name|source|kind|type)\s*\}", re.IGNORECASE)
_LOGIN = "basic.auth.user.info"
SECRET_NAME = re.compile(
    r"password|secret|token$|credential|key\.pem|(access|account|master|sas|api|hash)_key$|jaas|user\.info"
)


def _word(value: Any) -> Any:
    return value.strip().lower() if isinstance(value, str) else value


def _seconds(value: Any) -> float:
    value = value.total_seconds() if isinstance(value, timedelta) else value
    found = re.fullmatch(r"([0-9]*\.?[0-9]+)\s*([a-z]*)", str(value).strip().lower())
    if not found or found[2] not in _SECONDS or not 0.001 <= float(found[1]) * _SECONDS[found[2]] <= 604_800:
        raise ValueError("write a duration from 1ms to 168h, such as 100ms, 5s or 2m")
    return float(found[1]) * _SECONDS[found[2]]


def _listed(value: Any) -> Any:
    if isinstance(value, str):
        value = value.split(",")
    if isinstance(value, list):
        return [item.strip() if isinstance(item, str) else item for item in value if item not in ("", " ")]
    return value


def _brokers(value: Any) -> Any:
    listed = _listed(value)
    if not isinstance(listed, list) or not listed or not all(isinstance(item, str) for item in listed):
        raise ValueError("write host:port, or a comma-separated list of them")
    addresses = [item.rstrip("/").rpartition("://")[2] for item in listed]
    for address in addresses:
        if not _is_host_and_port(address if ":" in address else f"{address}:9092"):
            raise ValueError("write host:port, or a comma-separated list of them")
    return ",".join(addresses)


def _is_host_and_port(address: str) -> bool:
    found = _ADDRESS.fullmatch(address)
    if not found:
        return False
    return bool(found["host"] or found["v6"]) and 0 < int(found["port"]) < 65536


def split_address(address: str) -> tuple[str, int]:
    found = _ADDRESS.fullmatch(address)
    if not found or int(found["port"]) > 65535:
        raise ValueError("write host:port, such as 127.0.0.1:9464, or null to turn the listener off")
    return found["v6"] or found["host"] or "0.0.0.0", int(found["port"])


def _listen(value: Any) -> str | None:
    if value is None or _word(value) in ("off", "false", "none", ""):
        return None
    address = str(value).strip().rstrip("/").rpartition("://")[2]
    split_address(address)
    return address


def _ray_address(value: Any) -> str | None:
    """Ray's own `local` and `auto` are refused, since omnifeed must never start a cluster or guess at one."""
    if value is None or not (text := str(value).strip().rstrip("/")):
        return None
    scheme, _, place = text.rpartition("://")
    if scheme and not re.search(r":[^\]]*$", place):
        place += ":10001"
    is_valid = "@" not in place and _is_host_and_port(place)
    if not is_valid or scheme.lower() not in ("", "ray"):
        raise ValueError(
            "write ray://host:10001, or host:6379 if omnifeed runs on one of the cluster's nodes"
        )
    return f"ray://{place}" if scheme else place


def _start(value: str) -> str:
    word, colon, commit = (part.strip() for part in value.partition(":"))
    if word.lower() == "after" and commit:
        return f"after:{commit}"
    if word.lower() == "since":
        return _since(commit)
    if colon or word.lower() not in ("snapshot", "beginning", "now"):
        raise ValueError(f"write {STARTS}")
    return word.lower()


def _since(text: str) -> str:
    """`1h` is fixed as a time here, so that it is the same moment for every table, and on every retry."""
    time = parse_time(text)
    if time is None:
        raise ValueError(f"after since: write {EXAMPLES}")
    return f"since:{spelled(time)}"


def _condition(sql: str) -> str:
    check_syntax(sql)
    return sql.strip()


def _topic(template: Any) -> str:
    if not isinstance(template, str):
        raise ValueError('write it in quotes, such as "prod.cdc.{type}"')
    if not re.fullmatch(r"[A-Za-z0-9_.-]+", _PLACEHOLDER.sub("x", template.strip())):
        raise ValueError(
            "use letters, digits, `.`, `_` and `-`, and the placeholders {name}, {source}, {kind} and {type}"
        )
    return _PLACEHOLDER.sub(lambda found: f"{{{found[1].lower()}}}", template.strip())


def _as_text(value: Any) -> Any:
    """YAML reads the conditions `true` and `false` as booleans."""
    return str(value).lower() if isinstance(value, bool) else value


def _options(value: Any) -> Any:
    """Flattens options for librdkafka or Lance into lower-case, dotted names with string values."""
    if not isinstance(value, dict):
        return value
    options: dict[str, Any] = {}
    for key, item in value.items():
        name = str(key).strip().lower()
        if isinstance(item, dict):  # `sasl: {username: x}` and `--set kafka.client.sasl.username=x`.
            options |= {f"{name}.{inner}": text for inner, text in _options(item).items()}
        elif item is not None:
            options[name] = str(item).lower() if isinstance(item, bool) else item
    return {name: str(item) if isinstance(item, int | float) else item for name, item in options.items()}


def _hide_secret_options(options: dict[str, str]) -> dict[str, str]:
    for name, value in options.items():
        if SECRET_NAME.search(name):
            keep_secret(value)
    return options


def _registry(options: dict[str, str]) -> dict[str, str]:
    """Moves a login out of the URL, where messages and the HTTP client's log would show it."""
    options = {name: value.strip() for name, value in options.items()}
    urls: list[str] = []
    for url in filter(None, map(str.strip, options.get("url", "").split(","))):
        scheme, _, rest = url.partition("://")
        login, _, place = rest.rpartition("@")
        if scheme.lower() not in ("http", "https") or not place:
            raise ValueError("write its url as https://host:port or http://host:port")
        if login:
            options.setdefault(_LOGIN, unquote(login))
        urls.append(f"{scheme.lower()}://{place.rstrip('/')}")
    if options and not urls:
        raise ValueError("it needs a url, such as https://registry:8081")
    keep_secret(options.get(_LOGIN, "").partition(":")[2])
    return options and options | {"url": ",".join(urls)}


def _hide(secret: SecretStr) -> SecretStr:
    # A secret that was read from a file often ends in a newline, which is not part of it.
    text = secret.get_secret_value().strip()
    if not text:
        raise ValueError("it is empty; give it a value or leave it out")
    keep_secret(text)
    return SecretStr(text)


Word = BeforeValidator(_word)
Listed = BeforeValidator(_listed)
Text = Annotated[str, AfterValidator(str.strip)]
Names = Annotated[tuple[str, ...], Listed]
Seconds = Annotated[float, BeforeValidator(_seconds)]
Brokers = Annotated[str, BeforeValidator(_brokers)]
Listen = Annotated[str | None, BeforeValidator(_listen)]
RayAddress = Annotated[str | None, BeforeValidator(_ray_address)]
Start = Annotated[str, AfterValidator(_start)]
TopicTemplate = Annotated[str, BeforeValidator(_topic)]
Condition = Annotated[str, BeforeValidator(_as_text), AfterValidator(_condition)]
Options = Annotated[dict[str, str], BeforeValidator(_options), AfterValidator(_hide_secret_options)]
RegistryOptions = Annotated[Options, AfterValidator(_registry)]
Secret = Annotated[SecretStr, AfterValidator(_hide)]
