"""How a command is given one of many sources: `acme`, `acme/orders`, or that source's path."""

import os
from collections.abc import Collection, Iterable, Sequence
from functools import wraps
from typing import Any

from ...store.address import address_of
from ...store.errors import UsageError
from ...store.many.pattern import Pattern
from ...store.storage import normalize
from ..settings.load import load_settings
from .options import Command, called

_NAMES_SHOWN = 20


def naming_sources(command: Command) -> Command:
    """Goes above `with_settings`. Where the settings have a `*`, a SOURCE that is one of its matches becomes a name."""

    @wraps(command)
    def with_names(source: str | None, names: tuple[str, ...], **rest: Any) -> Any:
        pattern = _configured_pattern(rest) if source and "*" not in source else None
        if source is None or pattern is None:
            return command(source=source, names=names, **rest)
        if name := pattern.name_at(normalize(source)):
            within = [each if each.startswith(f"{name}/") else f"{name}/{each}" for each in names]
            return command(source=None, names=tuple(within or [name]), **rest)
        if _is_elsewhere(source):
            return command(source=source, names=names, **rest)
        return command(source=None, names=(source, *names), **rest)

    return with_names


def _configured_pattern(options: dict[str, Any]) -> Pattern | None:
    try:
        settings = load_settings(options["config"], options["assignments"], {})
    except UsageError:  # The command reports it, unless one of its flags makes up for it.
        return None
    return Pattern.of(settings.uri) if settings.has_many_sources else None


def _is_elsewhere(source: str) -> bool:
    """A bare name is always a name, whatever the working directory holds."""
    return (
        "://" in source
        or source.startswith(("/", "./", "../", "~"))
        or ("/" in source and os.path.exists(source))
    )


def partitions_called(names: Sequence[str], partitions: Iterable[str]) -> frozenset[str] | None:
    """Those of the named sources and tables. None, which means all, without a name."""
    by_name: dict[str, set[str]] = {}
    for partition in partitions:
        address = address_of(partition)
        for name in filter(None, (address.source, str(address))):
            by_name.setdefault(name, set()).add(partition)
    return frozenset(each for name in names for each in by_name[_one_called(name, by_name)]) or None


def _one_called(name: str, known: Collection[str]) -> str:
    found = called(name.rstrip("/"), known) or called(
        name.rstrip("/").removesuffix(".omni").removesuffix(".lance"), known
    )
    if len(found) == 1:
        return found[0]
    if not known:
        raise UsageError(
            f"The connector follows one history, so there is no {name!r} to choose. Leave it out."
        )
    raise UsageError(f"There is no source or table {name!r}. Choose from: {listed(known)}.")


def listed(names: Collection[str]) -> str:
    more = f" and {len(names) - _NAMES_SHOWN:,} more" if len(names) > _NAMES_SHOWN else ""
    return ", ".join(sorted(names)[:_NAMES_SHOWN]) + more
