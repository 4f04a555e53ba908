"""Loads the settings. Flags override `OMNIFEED_*` variables, which override the settings file."""

from __future__ import annotations

import logging
import os
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from difflib import get_close_matches
from pathlib import Path
from types import UnionType
from typing import Any, get_args

from pydantic import ValidationError

from ...store.errors import UsageError
from .files import FromFiles, open_logins, read_files, with_contents
from .model import IncludeSettings, Section, Settings, ViewSettings
from .values import SECRET_NAME, Secret, Text

log = logging.getLogger("omnifeed")

Tree = dict[str, Any]

_PREFIX = "OMNIFEED_"
_SHORT_VARIABLES = {"SOURCE": "source.uri", "BROKERS": "kafka.brokers", "BRANCH": "source.branch"}
_CLIENT_OPTIONS = ("kafka.client", "kafka.topic_config", "source.storage_options", "schema_registry")
_REFERENCE = re.compile(r"\$(\$?)\{([^}]*)\}")
_FILE_REFERENCE = re.compile(r"\$(\$?)\{(\s*file\s*:[^}]*)\}", re.IGNORECASE)
_NULL_IS_A_VALUE = ("metrics.listen",)


def load_settings(
    file: str | os.PathLike[str] | Mapping[str, Any] | None = None,
    assignments: Sequence[str] = (),
    flags: Mapping[str, Any] | None = None,
    defaults: Mapping[str, Any] | None = None,
    *,
    variables: bool = True,
    ignored: Collection[str] = (),
) -> Settings:
    """`file` is a path, or a file's contents. `assignments` are the arguments of `--set`.

    `flags` and `defaults` map dotted keys to values. The file's values for the `ignored` keys are not read.
    """
    layers = _dotted_layers(defaults)
    if file:
        written = file if isinstance(file, Mapping) else _file(os.fspath(file))
        layers.append(_expand(written, "", ignored))
    layers += map(_expand_files, _variables(os.environ if variables else {}))
    layers += [_expand(_assignment(text), "") for text in assignments]
    given_flags = {key: value for key, value in (flags or {}).items() if value is not None}
    layers += map(_expand_files, _dotted_layers(given_flags))
    tree: Tree = {}
    for layer in layers:
        tree = _merge(tree, _canonical(layer, Settings, ""))
    tree = _without_nulls(tree, "")
    contents = read_files(tree)
    settings = _validate(with_contents(tree, contents))
    return settings.with_logins(open_logins(tree, contents, _parse_login))


def _dotted_layers(values: Mapping[str, Any] | None) -> list[Tree]:
    return [_nested(key, value) for key, value in (values or {}).items()]


def _validate(tree: Tree) -> Settings:
    try:
        return Settings.model_validate(tree)
    except ValidationError as error:
        raise UsageError(_explain(error)) from None


def _parse_login(key: str, value: Any) -> Any:
    return _validate(_nested(key, value)).login(key).value


def _file(path: str) -> Tree:
    from .text import read_file  # PyYAML is slow to import, and many commands are given no YAML.

    tree = read_file(path)
    if tree is not None and not isinstance(tree, dict):
        raise UsageError(f"{path} does not hold settings. Write `key: value` lines, such as `name: crm`.")
    return tree or {}


def _assignment(text: str) -> Tree:
    key, equals, value = text.partition("=")
    if not equals or not key.strip():
        raise UsageError("--set takes KEY=VALUE, such as --set kafka.partitions=3.")
    return _nested(key.strip(), _value(key, value, f"The value of --set {key}"))


def _value(key: str, text: str, where: str) -> Any:
    """Parses a variable or a `--set` value. A text setting loses YAML quotes and is otherwise taken literally."""
    from .text import parse_yaml

    text = text.strip()
    if _takes_text(key, text):
        with suppress(UsageError):  # A secret such as `"abc` is not a quoted string, so its quote is kept.
            if text.startswith(('"', "'")) and isinstance(unquoted := parse_yaml(text, where), str | None):
                return unquoted
    elif text[:1] in ("[", "{", '"', "'") and not re.match(r"\[[0-9a-f:]+\]:", text):  # Not `[::1]:9092`.
        # YAML would read `[*.body]` as an alias and `[${NAME}]` as a map, so such items are quoted first.
        listed = re.sub(r"(?<=[\[,])\s*(\*[^,\]]*|\$\{[^}]+\})", r' "\1"', text) if text[0] in "[{" else text
        return parse_yaml(listed, where)
    return None if text.lower() in ("", "~", "null") else text


def _takes_text(key: str, text: str) -> bool:
    """Whether the setting `key` takes one string, rather than a list or a map."""
    section, _, name = _letters(key).rpartition(".")
    if section.startswith("source.storageoptions"):
        return True
    of_clients = section.startswith(("kafka.client", "kafka.topicconfig", "schemaregistry"))
    if of_clients or (section, name) in (("", "source"), ("", "schemaregistry")):
        # These may also be maps, as in `kafka.client.sasl={username: feed}` and `source={uri: db}`.
        return bool(SECRET_NAME.search(key.lower())) or not re.match(r"\{(\s*\}|.*:)", text, re.DOTALL)
    kind = _annotation(section, name)
    if kind is str:
        return name != "brokers"
    return Text in get_args(kind) or Secret in get_args(kind)


def _annotation(section: str, name: str) -> Any:
    """The type of a setting, given as its `_letters`. None if there is no such setting."""
    inner = _section(Settings, section) if section in Settings.model_fields else None
    model = inner or Settings
    field_name = _field_name(model, name)
    return model.model_fields[field_name].annotation if field_name else None


def _field_name(model: type[Section], letters: str) -> str | None:
    return next((name for name in model.model_fields if name.replace("_", "") == letters), None)


def _variables(environment: Mapping[str, str]) -> Iterator[Tree]:
    known = {key.replace(".", "_").upper(): key for key in _dotted_keys(Settings, "")} | _SHORT_VARIABLES
    for variable, text in sorted(environment.items()):
        if not variable.startswith(_PREFIX) or not text.strip():
            continue
        name = variable.removeprefix(_PREFIX).replace("__", "_").upper()
        if name in known:
            yield _nested(known[name], _value(known[name], text, f"The variable {variable}"))
        elif option := _client_option(name, text):
            yield option
        elif close := get_close_matches(name, known, 1, 0.85):
            # Kubernetes sets variables such as OMNIFEED_PORT for a service of that name, so only warn.
            log.warning("%s is not a setting and is ignored. Did you mean %s%s?", variable, _PREFIX, close[0])


def _client_option(name: str, text: str) -> Tree | None:
    """The setting for a variable such as KAFKA_CLIENT_LINGER_MS, which names an option of a client library."""
    for key in _CLIENT_OPTIONS:
        prefix = f"{key.replace('.', '_').upper()}_"
        if name.startswith(prefix):
            option = name.removeprefix(prefix).lower()
            if key != "source.storage_options":  # Only Lance spells its options with underscores.
                option = option.replace("_", ".")
            return _nested(key, {option: text})
    return None


def _nested(key: str, value: Any) -> Tree:
    parts = key.split(".")
    if len(parts) > 3 and parts[0].lower() != "views":  # A client option's name contains dots.
        parts[2:] = [".".join(parts[2:])]
    for part in reversed(parts):
        value = {part: value}
    return value


def _letters(key: str) -> str:
    """What all the spellings of a key have in common."""
    return re.sub(r"[-_ ]", "", key.lower())


def _expand(
    value: Any, path: str, ignored: Collection[str] = (), syntax: re.Pattern[str] = _REFERENCE
) -> Any:
    """Fills in variables, and marks the values that refer to files. Those are read once the layers are merged."""
    if any(f"{_letters(path)}.".startswith(f"{_letters(key)}.") for key in ignored):
        return None
    if isinstance(value, Mapping):
        return {
            str(key): _expand(item, f"{path}.{key}".lstrip("."), ignored, syntax)
            for key, item in value.items()
        }
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, list | tuple):
        return [_expand(item, path, (), syntax) for item in value]
    return _expand_text(value, path, syntax) if isinstance(value, str) else value


def _expand_files(layer: Tree) -> Tree:
    """In a variable or a flag, the shell has filled in the variables already."""
    return _expand(layer, "", syntax=_FILE_REFERENCE)


def _expand_text(text: str, path: str, syntax: re.Pattern[str]) -> str:
    parts: list[str | Path] = []
    end = 0
    for reference in syntax.finditer(text):
        parts += [text[end : reference.start()], _referred_to(reference, path)]
        end = reference.end()
    parts.append(text[end:])
    if not any(isinstance(part, Path) for part in parts):
        return "".join(map(str, parts))
    value = FromFiles(text)
    value.parts = parts
    return value


def _referred_to(reference: re.Match[str], path: str) -> str | Path:
    escaped, name = reference.groups()
    if escaped:
        return f"${{{name}}}"
    if _FILE_REFERENCE.fullmatch(reference[0]):
        file = name.partition(":")[2].strip()
        if not file or "${" in file:
            raise UsageError(f"{path} needs a plain path after `file:`, as in ${{file:/run/secrets/token}}.")
        return Path(os.path.expanduser(file)).absolute()
    if name not in os.environ:
        # Inside a longer secret, `${...}` may be part of the secret, so its name is not shown.
        shown = "***" if reference[0] != reference.string and SECRET_NAME.search(path.lower()) else name
        raise UsageError(
            f"{path} uses the variable {shown}, which is not set. Set it, or write $${{ for ${{."
        )
    return os.environ[name].rstrip("\r\n")


def _section(model: type[Section], name: str) -> type[Section] | None:
    annotation = model.model_fields[name].annotation
    kinds = get_args(annotation) if isinstance(annotation, UnionType) else (annotation,)
    return next((kind for kind in kinds if isinstance(kind, type) and issubclass(kind, Section)), None)


def _dotted_keys(model: type[Section], prefix: str) -> Iterator[str]:
    for name in model.model_fields:
        inner = _section(model, name)
        yield from _dotted_keys(inner, f"{prefix}{name}.") if inner else [f"{prefix}{name}"]


def _canonical(tree: Any, model: type[Section], prefix: str) -> Any:
    """Renames keys such as `pollInterval` to the model's field names, and refuses unknown keys."""
    if not isinstance(tree, dict):
        return tree
    found: Tree = {}
    for written, value in tree.items():
        first, dot, rest = written.strip().partition(".")
        name = _field_name(model, _letters(first))
        if name is None:
            raise _unknown(prefix, written, model)
        if dot:
            value = {rest: value}
        value = _canonical_value(value, model, name, prefix)
        if name in found and not dot:
            raise UsageError(f"{prefix}{name} is set twice, in two spellings. Keep one.")
        found = _merge(found, {name: value})
    return found


def _canonical_value(value: Any, model: type[Section], name: str, prefix: str) -> Any:
    """Writes out the short forms `source: URI` and `schema_registry: URL`, and renames the keys inside a section."""
    if inner := _section(model, name):
        if name == "source" and isinstance(value, str):
            value = {"uri": value}
        return _canonical(value, inner, f"{prefix}{name}.")
    if name == "schema_registry" and isinstance(value, str):
        return {"url": value}
    if name == "views" and isinstance(value, dict):
        return {view: _canonical(item, ViewSettings, f"views.{view}.") for view, item in value.items()}
    if name == "include" and isinstance(value, dict):
        return {
            field: _canonical(item, IncludeSettings, f"{prefix}include.{field}.")
            for field, item in value.items()
        }
    return value


def _unknown(prefix: str, written: str, model: type[Section]) -> UsageError:
    wanted = written.lower()
    choices = {key.rpartition(".")[2]: key for key in _dotted_keys(Settings, "")}
    choices |= {name: f"{prefix}{name}" for name in model.model_fields}
    close = get_close_matches(wanted, choices, 1)
    names = ", ".join(model.model_fields)
    advice = f"Did you mean {choices[close[0]]}?" if close else f"Choose from: {names}."
    # YAML reads `token:abc`, without a space, as one key. Show only the name, as the rest may be a secret.
    return UsageError(f"There is no setting {prefix}{re.split('[:=]', written)[0][:80]}. {advice}")


def _merge(under: Tree, over: Tree) -> Tree:
    merged = dict(under)
    for key, value in over.items():
        both = isinstance(value, dict) and isinstance(merged.get(key), dict)
        merged[key] = _merge(merged[key], value) if both else value
    return merged


def _without_nulls(tree: Tree, prefix: str) -> Tree:
    """Removes the keys that have no value, so that they get their defaults."""
    return {
        key: _without_nulls(value, f"{prefix}{key}.") if isinstance(value, dict) else value
        for key, value in tree.items()
        if value is not None or f"{prefix}{key}" in _NULL_IS_A_VALUE
    }


def _explain(error: ValidationError) -> str:
    problems: dict[str, str] = {}
    for problem in error.errors(include_input=False):
        path = ".".join(part for part in problem["loc"] if isinstance(part, str) and "[" not in part)
        message = problem["msg"].removeprefix("Value error, ").replace("Input should", "it should")
        if problem["type"] in ("model_type", "dict_type"):
            message = "it should be a map of `key: value` lines"
        message = re.sub(r"valid (tuple|frozenset)", "list", message).replace(" after validation", "")
        problems.setdefault(path, re.sub(r"^(Tuple|Value|Dictionary) should", "it should", message))
    return " ".join(
        f"{f'The setting {path} is' if path else 'The settings are'} wrong: {message}."
        for path, message in problems.items()
    )
