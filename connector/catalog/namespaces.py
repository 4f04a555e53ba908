"""Keeps a connector that began before namespaces were followed from publishing their tables unasked."""

from collections.abc import Iterator

from ...store.model import Source
from ..settings.model import Settings
from ..state.checkpoint import Checkpoint
from .patterns import is_glob, matches
from .rules import TYPES, Rule

_SEPARATOR = "$"
_LISTED = 10


def limit_namespaces(source: Source, settings: Settings, checkpoint: Checkpoint) -> None:
    """Has the source list only those tables of namespaces that the checkpoint follows or the settings name."""
    if checkpoint.follows_namespaces:
        source.admit_from_namespaces(None)
        return
    published = {name for name, stream in checkpoint.streams.items() if stream.topic}
    begun = published | checkpoint.offsets.keys()
    # A table that is excluded is listed too, so that the rule finds it, and nobody is told of it again.
    patterns = [*_naming_patterns(settings, checkpoint), *settings.select.exclude_types]
    source.admit_from_namespaces(
        lambda name: name in begun or any(matches(pattern, [name], True) for pattern in patterns)
    )


def _naming_patterns(settings: Settings, checkpoint: Checkpoint) -> Iterator[str]:
    """A glob such as `*` that is in use already was not written for these tables, unless it spells a namespace."""
    for pattern in settings.select.types:
        is_new = Rule(TYPES, pattern).key not in checkpoint.rules
        if is_new or not is_glob(pattern) or _SEPARATOR in pattern:
            yield pattern
    if not settings.select.types:  # A command such as `status` may lack the connector's settings file.
        yield from _stored_patterns(checkpoint)


def _stored_patterns(checkpoint: Checkpoint) -> list[str]:
    stored = map(Rule.of, checkpoint.rules)
    return [rule.pattern for rule in stored if rule.setting == TYPES and _SEPARATOR in rule.pattern]


def left_out_notice(source: Source) -> str | None:
    """Tells which tables `limit_namespaces` leaves out, and how to publish them."""
    names = sorted(source.not_admitted())
    if not names:
        return None
    listed = ", ".join(names[:_LISTED])
    if len(names) > _LISTED:
        listed += f" and {len(names) - _LISTED:,} more"
    return (
        f"{listed}: this connector began before omnifeed followed namespaces. To publish such a table, name it in "
        'select.types, beside the tables that are published already. `["*", "*$*"]` names every table.'
    )
