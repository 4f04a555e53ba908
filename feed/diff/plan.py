"""Decides which fragments a diff must read, from the metadata of the two versions alone."""

from __future__ import annotations

from collections import Counter
from collections.abc import Container, Hashable, Sequence
from dataclasses import dataclass
from enum import StrEnum

from ...store.lance.compaction import only_compacted
from ...store.lance.fragment import Fragment
from ...store.lance.table import LanceTable


class Path(StrEnum):
    """How a diff is read: only what changed, both versions in full, or from a server. It is a metric label."""

    PRUNED = "pruned"
    FALLBACK = "fallback"
    SERVER = "server"


class Why(StrEnum):
    """The reason for a plan's `Path`. It is a metric label."""

    CANDIDATES = "candidates"  # Only the fragments and rows that differ are read.
    COMPACTION = "compaction"  # Proven empty; nothing is read.
    ONE_SIDED = "one_sided"  # One version has no rows, so every row of the other is a change.
    REWRITTEN = "rewritten"  # The versions share no data file, or a table without a key has other columns.
    STRATEGY = "strategy"  # `strategy: full`.
    SERVED = "served"  # The server worked out the changes.


@dataclass(frozen=True)
class Plan:
    """The fragments that differ between two versions.

    `pairs` holds the fragments that were changed in place. Every live row of a fragment in `before_only` or
    `after_only` is a candidate. A fragment that is not listed is the same in both versions.
    """

    why: Why
    pairs: Sequence[tuple[Fragment, Fragment]] = ()
    before_only: Sequence[Fragment] = ()
    after_only: Sequence[Fragment] = ()

    @property
    def path(self) -> Path:
        if self.why is Why.SERVED:
            return Path.SERVER
        return Path.FALLBACK if self.why in (Why.REWRITTEN, Why.STRATEGY) else Path.PRUNED

    def reads_at_most(self, rows: int) -> bool:
        """Whether the fragments' row counts prove that the diff reads at most this many rows."""
        if self.why is Why.STRATEGY or any(
            old_fragment.files != new_fragment.files or new_fragment.has_overlays
            for old_fragment, new_fragment in self.pairs
        ):
            return False
        whole = sum(fragment.rows for fragment in (*self.before_only, *self.after_only))
        return (
            whole
            + sum(abs(old_fragment.rows - new_fragment.rows) for old_fragment, new_fragment in self.pairs)
            <= rows
        )


def plan(before: LanceTable | None, after: LanceTable | None, strategy: str = "auto") -> Plan:
    old = before.fragments if before else []
    new = after.fragments if after else []
    if strategy == "full":
        return Plan(Why.STRATEGY, (), old, new)
    if before and after and before.rows and after.rows:
        return _plan_two_sided(before, after)
    return Plan(Why.ONE_SIDED, (), old, new)


def _plan_two_sided(before: LanceTable, after: LanceTable) -> Plan:
    old, new = before.fragments, after.fragments
    # Under another schema, the same files can read as other values.
    same_schema = before.version.fields == after.version.fields
    shared = set(old).intersection(new) if same_schema else set()
    old, new = _without(old, shared), _without(new, shared)

    pairs = _pair(old, new)
    before_only = _without(old, pairs.keys())
    after_only = _without(new, set(pairs.values()))
    if before_only and after_only and only_compacted(before.version, after.version):
        return Plan(Why.COMPACTION)
    why = Why.CANDIDATES if shared or pairs else Why.REWRITTEN
    return Plan(why, list(pairs.items()), before_only, after_only)


def _without(fragments: Sequence[Fragment], left_out: Container[Fragment]) -> list[Fragment]:
    return [fragment for fragment in fragments if fragment not in left_out]


def _pair(old: Sequence[Fragment], new: Sequence[Fragment]) -> dict[Fragment, Fragment]:
    """Pairs old fragments with new ones that share a data file, if that file occurs exactly once in each version.

    Fragment ids, row ids and version stamps are not used, because Lance has been known to reuse them. A pair
    only claims that offsets line up. Every column whose storage differs is still compared, the key included,
    so a wrong pair would cost time but could not hide a change.
    """
    if not old or not new:
        return {}
    old_holders = _sole_holders(old)
    pairs: dict[Fragment, Fragment] = {}
    paired_new: set[Fragment] = set()
    for file, fragment in _sole_holders(new).items():
        other = old_holders.get(file)
        if other is None or other in pairs or fragment in paired_new:
            continue
        if other.physical_rows == fragment.physical_rows:
            pairs[other] = fragment
            paired_new.add(fragment)
    return pairs


def _sole_holders(fragments: Sequence[Fragment]) -> dict[Hashable, Fragment]:
    """The fragment of each data file that occurs exactly once, in the order of the fragments."""
    counts = Counter(file for fragment in fragments for file in fragment.files)
    return {file: fragment for fragment in fragments for file in fragment.files if counts[file] == 1}
