"""Binds `kafka.partition_by` to streams, and refuses the rules that cannot work."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import chain

from ...feed.structs import Path
from ...store.errors import Halt, Reason, UsageError
from ...store.model import Commit, Kind, Table
from ...store.remedies import RESET, Advice, reset_to_snapshot
from ..state.checkpoint import Partitioning, Property, Redaction, Stream, redactions_of
from .columns import properties_of
from .rules import Rules
from .struct_fields import fields_of
from .views import kind_of

# The values of these types have no one spelling in a key, or are too large for one.
_UNFIT = re.compile(r"float|blob|vector|list|map|struct|null")
_VERBS = {Redaction.EXCLUDE: "excluded", Redaction.MASK: "masked", Redaction.HASH: "hashed"}


def bind_partitioning(stream: Stream, rules: Rules, commit: Commit) -> Partitioning | None:
    """Without its node, which the caller finds with `node_of`. A column that is yet to be added does not count."""
    matched, was = _matched(stream, rules), stream.partitioning
    columns = _columns(stream, matched, rules)
    if was and was.rules == tuple(matched) and len(columns) < len(was.columns):
        raise Halt(
            Reason.SCHEMA_CHANGE,
            f"At commit {commit.id}, {stream.name} loses a column of kafka.partition_by ({', '.join(was.names)}). "
            "Everything before it was delivered.",
            Advice(
                "Change that setting, delete the topic, and fill it again with ",
                reset_to_snapshot(needs_new_settings=True),
                ".",
                without_kafka="Change that setting.",
            ),
        )
    if stream.path and (missing := _missing(matched, rules)):
        raise UsageError(
            f"kafka.partition_by has {missing[0]!r} for the view {stream.name}, whose columns are: "
            f"{', '.join(column.name for column in stream.columns or ())}."
        )
    return Partitioning(columns, tuple(matched)) if columns else None


def node_of(stream: Stream, columns: Sequence[Path], ends: tuple[str, str] | None) -> str | None:
    """The node type whose ids choose the partition, if the columns are just those. `ends` are an edge's."""
    name = ".".join(columns[0]) if len(columns) == 1 else ""
    if stream.path:
        return kind_of(stream.name, stream.path).node_in(name)
    return ends[name == "dst"] if ends and name in ("src", "dst") else None


def check_partition_rules(rules: Rules, tables: Iterable[Table]) -> None:
    """Checks the rules against the tables at the head."""
    partitioned: dict[str, str] = {}
    nodes: dict[str, str | None] = {}
    for table in tables:
        type, key = table.type, tuple(column.name for column in table.key)
        stream = Stream(type.kind, type.name, "", key=key, columns=properties_of(table))
        if columns := _columns(stream, _matched(stream, rules), rules):
            partitioned[type.id], nodes[type.name] = type.name, node_of(stream, columns, type.ends)
    for edge, node in nodes.items():
        if node in partitioned:
            raise UsageError(
                f"kafka.partition_by puts each {edge} in the partition that its node's id chooses, but has another "
                f"rule for the nodes of {partitioned[node]}. Remove one of the two."
            )


def repartitioned(streams: Mapping[str, Stream], rules: Rules) -> Iterator[tuple[str, list[str]]]:
    """The streams whose topics have another rule than the settings give them, each with the new columns."""
    for id, stream in streams.items():
        was = stream.partitioning or Partitioning(())
        has_or_had_rules = bool(was.columns or rules.partition_by)
        if not has_or_had_rules or not _is_published_to_a_topic(stream, rules):
            continue
        matched = _matched(stream, rules)
        names = _names_under(rules, stream, matched, was)
        has_same_rules = bool(was.rules) and tuple(matched) == was.rules
        if not has_same_rules and names != list(was.names):
            yield id, names


def _is_published_to_a_topic(stream: Stream, rules: Rules) -> bool:
    return stream.topic is not None and not stream.dropped and rules.publishes(stream)


def _names_under(
    rules: Rules, stream: Stream, matched: Mapping[str, Sequence[Path]], was: Partitioning
) -> list[str]:
    """The columns that these rules would partition the stream by, including those that it lacks so far."""
    names = [".".join(path) for path in _columns(stream, matched, rules)]
    names += _missing(matched, rules)
    if stream.columns is not None:
        return names
    # Only the rules' own words are known.
    words = rules.partition_rules(rules.bind_type(stream.rules, stream.name)).values()
    return [word for word in words if word in names or word in was.names]


def require_same_partitioning(
    streams: Mapping[str, Stream], rules: Rules, is_filled: Callable[[str], bool]
) -> None:
    for id, names in repartitioned(streams, rules):
        if (topic := streams[id].topic) and is_filled(topic.name):
            was = streams[id].partitioning
            raise filled_otherwise(topic.name, was.names if was else (), names)


def filled_otherwise(topic: str, was: Sequence[str], now: Sequence[str]) -> Halt:
    return Halt(
        Reason.SETTINGS,
        f"{topic} was filled with partitions chosen by {', '.join(was) or 'its key'}, and under kafka.partition_by they "
        f"would now be chosen by {', '.join(now) or 'its key'}. A row's events would then be in two partitions.",
        Advice("Set it back, or delete the topic and fill it again with ", RESET, "."),
    )


def typed_columns(stream: Stream) -> list[tuple[Path, str | None]]:
    """The columns that choose the stream's partitions, each with its type."""
    return [(path, _type_at(stream, path)) for path in (stream.partitioning or Partitioning(())).columns]


def _matched(stream: Stream, rules: Rules) -> dict[str, list[Path]]:
    """The columns of each rule for this stream, in the order of the settings."""
    bound = rules.bind_type(stream.rules, stream.name)
    keys = rules.partition_rules(bound)
    if not keys:
        return {}
    # A view's columns have the redactions of its inputs, and no rules.
    columns = rules.bind_columns(stream.name, keys if stream.path else bound, stream.columns or ())
    matched = {key: _paths_with_rule(key, columns) for key in keys}
    redactions = redactions_of(stream.columns if stream.path else columns)
    for path in chain.from_iterable(matched.values()):
        _require_in_clear(stream, path, redactions)
    return matched


def _paths_with_rule(key: str, columns: Sequence[Property]) -> list[Path]:
    """Whole columns come before fields."""
    paths: list[Path] = [(column.name,) for column in columns if key in column.rules]
    for column in columns:
        paths += [(column.name, *field.path) for field in column.fields if key in field.rules]
    return paths


def _require_in_clear(stream: Stream, path: Path, redactions: Mapping[Path, Redaction]) -> None:
    around = [how for at, how in redactions.items() if path[: len(at)] == at]
    if around and around[0] in _VERBS:
        raise _refused(stream, path, f"is {_VERBS[around[0]]}, and keys are published in clear")


def _columns(stream: Stream, matched: Mapping[str, Sequence[Path]], rules: Rules) -> tuple[Path, ...]:
    columns = tuple(dict.fromkeys(chain.from_iterable(matched.values())))
    for path in columns:
        _require_fit_for_a_key(stream, path, rules)
    is_the_default = stream.kind is Kind.NODE and columns == (("id",),)
    return () if is_the_default else columns


def _require_fit_for_a_key(stream: Stream, path: Path, rules: Rules) -> None:
    type = _type_at(stream, path)
    if type is None:
        raise _refused(stream, path, "is inside a list")
    if _UNFIT.match(type):
        raise _refused(stream, path, f"is of the type {type}")
    may_repeat_keys = rules.keeps_one and stream.kind is Kind.TABLE and bool(stream.key)
    if may_repeat_keys and path[0] not in stream.key:
        raise _refused(
            stream, path, "can differ among the rows of one key under `on_duplicate_key: keep_one`"
        )


def _missing(matched: Mapping[str, Sequence[Path]], rules: Rules) -> list[str]:
    """The columns that a stream lacks, although a rule names it exactly. A glob may match types without them."""
    unmatched = [rules.partition_by[key] for key, paths in matched.items() if not paths]
    return [column for type, column in unmatched if not any(letter in type for letter in "*?[")]


def _type_at(stream: Stream, path: Path) -> str | None:
    """None if the path leads into a list."""
    type = next((column.type for column in stream.columns or () if column.name == path[0]), None)
    for name in path[1:]:
        type = dict(fields_of(type)).get(name) if type and type.startswith("struct") else None
    return type


def _refused(stream: Stream, path: Path, problem: str) -> UsageError:
    return UsageError(
        f"kafka.partition_by would put {stream.name}.{'.'.join(path)} in the key, but it {problem}. "
        "Choose another column."
    )
