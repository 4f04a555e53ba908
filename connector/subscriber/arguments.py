"""Checks the arguments of `subscribe`, and loads its settings."""

import os
from collections.abc import Mapping
from typing import Any

from ...store.errors import UsageError
from ...store.storage import require_path
from ..settings.load import load_settings
from ..settings.model import Settings
from ..sinks.position import PREFIX

# A file that is shared with `omnifeed run` may set these, with variables that only the service's environment has.
_IGNORED = (
    "source.uri",
    "format",
    "schema_registry",
    "metrics",
    "kafka.brokers",
    "kafka.client",
    "kafka.aws_msk_iam",
    "kafka.topic",
    "kafka.topic_config",
    "kafka.partition_by",
    "kafka.partitions",
    "kafka.replication_factor",
)


def check_arguments(
    source: object, state: object, position: object, follow: object, settings: object, read_back: object
) -> None:
    require_path(source)
    for name, value, kinds, wanted in (
        ("state", state, str | os.PathLike | None, "a file's path"),
        ("position", position, str | None, "the text of `batch.position`"),
        ("settings", settings, Mapping | str | os.PathLike | None, "a dict or a file's path"),
    ):
        if not isinstance(value, kinds):
            raise UsageError(f"`{name}` takes {wanted}, and not a {type(value).__name__}.")
    if read_back is not None and not callable(read_back):
        raise UsageError(
            f"`read_back` takes a function of a type's name, and not a {type(read_back).__name__}."
        )
    if isinstance(follow, str):  # "false" is true in Python, and the loop would never end.
        raise UsageError("`follow` takes True or False, and not a str.")
    if state is not None and position is not None:
        raise UsageError("`state` and `position` are two ways to resume. Give one of them.")
    if isinstance(state, str) and state.startswith(PREFIX):
        raise UsageError("`state` takes a file's path, and this is a position. Pass it as `position`.")


def settings_for(
    source: str | os.PathLike[str], settings: Mapping[str, Any] | str | os.PathLike[str] | None
) -> Settings:
    flags = {"source.uri": os.fspath(source)}
    return load_settings(settings, flags=flags, variables=False, ignored=_IGNORED).with_required_key()
