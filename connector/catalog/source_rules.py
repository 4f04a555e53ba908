"""Checks the rules against each of many sources, since they need not all have the same types and columns.

| A rule that                                        | Is                                                        |
|----------------------------------------------------|-----------------------------------------------------------|
| Matches nothing in any source                      | Refused, as for one source. Until one comes, it is unproven |
| Names a type that a source does not have           | Not about that source                                     |
| Hides a column that its type lacks in a source     | A reason to hold that source: the column may have another name there |

A rule is proven once for each stream. From then on it follows that stream's renames and drops, as with one source.
"""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace

from ...store.address import address_of
from ...store.errors import Halt, OmnifeedError, Reason, UsageError
from ...store.model import Kind, Partition, Source
from ...store.remedies import RESET, Advice
from ..state.checkpoint import Checkpoint, Stream
from .rules import EXCLUDE_TYPES, PROPERTIES, WHERE, Rules
from .validate import Candidate, check_new_rules, check_rules, no_match, property_names, types_in, unchecked


def check_against_source(
    rules: Rules, source: Source, views: Collection[str], streams: Mapping[str, Stream]
) -> None:
    """Refuses rules that do not fit. Sources that arrive are checked further, one by one, by `SourceRules`."""
    check = _check_among_many if source.has_arrivals() else check_rules
    check(rules, source, views, streams)


def _check_among_many(
    rules: Rules, source: Source, views: Collection[str], streams: Mapping[str, Stream]
) -> None:
    """Refuses a new rule that matches nothing in any of the sources that can be read, if there are some."""
    new = unchecked(rules)
    types = _readable_types(rules, source) if new else []
    if not types:
        return
    check_new_rules(new, rules, source, types, views, streams)
    # Another source may spell the name in another letter case, and must not publish more for that.
    for rule in new:
        if rule.hides or rule.setting in (WHERE, EXCLUDE_TYPES):
            rules.ignores_case[rule.key] = rule.pattern not in rules.view_names


def _readable_types(rules: Rules, source: Source) -> list[Candidate]:
    found: list[Candidate] = []
    for name, partition in source.partitions().items():
        try:
            found += [replace(type, may_fail=True) for type in types_in(name, partition, rules)]
        except OmnifeedError:  # Its own turn reports that.
            continue
    return found


class SourceRules:
    """It does nothing for a partition that is not of one of many sources."""

    def __init__(self, source: Source, rules: Rules, views: Collection[str]) -> None:
        self._source, self._rules, self._views = source, rules, views
        self._admitted: set[str] = set()

    def admit(self, partition: str, checkpoint: Checkpoint) -> None:
        """Raises unless the rules fit the whole of the partition's source, in which one table may be a copy of another."""
        name = address_of(partition).source
        if name is None or name in self._admitted:
            return
        _check_among_many(self._rules, self._source, self._views, checkpoint.trunk_streams)
        for beside, history in self._source.partitions_beside(partition).items():
            _require_same_kind(name, history, checkpoint.streams_in(beside).values())
            if self._rules.restrict:
                self._check_types(beside, history, checkpoint)
        self._admitted.add(name)

    def forget(self, partition: str) -> None:
        self._admitted.discard(address_of(partition).source or "")

    def proven(self, id: str, stream: Stream, partition: Partition) -> Stream:
        """For a stream that is about to be read, which may be of a type that came after its source was admitted."""
        address = address_of(stream.partition)
        if address.source is None or address.branch is not None or not self._rules.restrict:
            return stream
        required = self._required(stream.partition, stream.name, stream.rules)
        if required.keys() == set(stream.proven_rules):
            return stream
        for type in types_in(stream.partition, partition, self._rules):
            if type.id == id:
                self._check(stream.partition, type, stream)
        return replace(stream, proven_rules=tuple(required))

    def _check_types(self, name: str, partition: Partition, checkpoint: Checkpoint) -> None:
        for type in types_in(name, partition, self._rules):
            try:
                self._check(name, type, checkpoint.streams.get(type.id))
            except Halt:  # A table that cannot be read halts alone, and is checked before it is published.
                if type.pin:
                    raise

    def _check(self, partition: str, type: Candidate, stream: Stream | None) -> None:
        if not type.is_read:
            return
        rules = self._rules
        known = stream if stream and not stream.dropped else None
        bound = rules.bind_type(known.rules if known else {}, type.name)
        self._require_allow_lists(partition, type, bound)
        for key, pattern in self._required(partition, type.name, bound).items():
            is_proven = known is not None and key in known.proven_rules
            if not (is_proven or type.has_a_match(rules.all[key], pattern, True)):
                raise _unfit(partition, no_match(rules.all[key], "properties", property_names([type])))

    def _required(self, partition: str, type: str, bound: Mapping[str, str]) -> dict[str, str]:
        """The hiding rules that must match a column. A glob need not match in every type, unless there is just one."""
        member = self._source.member_of(partition)
        is_alone = member is not None and member.holds_one_table()
        hiding = (rule for key, rule in self._rules.all.items() if rule.hides and bound.get(key))
        return {rule.key: bound[rule.key] for rule in hiding if is_alone or rule.names_exactly(type)}

    def _require_allow_lists(self, partition: str, type: Candidate, bound: Collection[str]) -> None:
        """An allow-list that missed its type by letter case would let every column through."""
        listed = [rule for rule in self._rules.all.values() if rule.setting == PROPERTIES]
        missed = [rule for rule in listed if rule.is_about(type.name)]
        if missed and not any(rule.key in bound for rule in listed):
            raise _unfit(partition, no_match(missed[0], "properties", property_names([type])))


def _unfit(partition: str, error: UsageError) -> UsageError:
    return UsageError(
        f"In the source {address_of(partition).source}, {error.statement} So nothing more of it is published. Give "
        "its column the name that the rule has, or follow this source with a connector of its own."
    )


def _require_same_kind(name: str, partition: Partition, streams: Iterable[Stream]) -> None:
    """A table's version numbers could pass for those of the graph that had its place."""
    had_a_graph = any(
        stream.kind is Kind.NODE and stream.selected and stream.is_settled for stream in streams
    )
    if had_a_graph and partition.holds_one_table():
        raise Halt(
            Reason.OTHER_SOURCE,
            f"A table has taken the place of the graph {name}.",
            Advice("Restore the graph, or follow the table with ", RESET, "."),
        )
