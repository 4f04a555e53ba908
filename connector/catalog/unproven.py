"""Halts a plain table that has fields without evidence, and names the setting that settles it either way."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from ...feed.structs import Path
from ...store.errors import Halt, Reason
from ...store.model import Commit
from .fields import Fields
from .patterns import is_glob
from .rules import Rules, hides, reviewed_setting

_LISTED = 20


@dataclass(frozen=True)
class Unproven:
    table: str
    commit: Commit
    until: int  # The time that `select.reviewed` needs, in order to cover every version there is.
    rules: Rules

    def require_none_since(
        self, last: Fields, now: Fields, once_hidden: Sequence[Path], unknown: Sequence[Path]
    ) -> None:
        """For the step from the version that was judged `last`."""
        if once_hidden:
            raise self._halt(
                f"would publish {_listed(once_hidden)}, whose values have been hidden so far", once_hidden
            )
        swap = _Swap(last, now, self.rules)
        left = [path for path in unknown if not swap.settles(path)]
        if not left:
            return
        gained = [path for path in left if path not in last.rules]
        if gained and swap.can_be_lifted:
            raise self._halt_at_swap(swap, gained)
        raise self._halt(
            f"has another schema, and its files do not show where {_listed(left)} came from", left
        )

    def require_none_until_head(self, orphans: Sequence[Path]) -> None:
        if orphans:
            raise self._halt(
                f"has {_listed(orphans)}, and its later versions do not show whether that became a column which is hidden",
                orphans,
            )

    def _halt(self, problem: str, paths: Sequence[Path]) -> Halt:
        return Halt(
            Reason.SCHEMA_CHANGE,
            f"At version {self.commit.id}, {self.table} {problem}. It hides some values, so nothing of that version was "
            f"published. Add those that hold private values to select.mask or select.exclude_properties, as in "
            f"{self._named(paths[-1:])}. Then confirm that the rest are public with "
            f"{reviewed_setting(self.table, self.until)}, and restart.",
        )

    def _halt_at_swap(self, swap: "_Swap", gained: Sequence[Path]) -> Halt:
        lifted = " and ".join(f"{rule.pattern!r} out of {rule.place}" for rule in swap.rules_of_lost)
        return Halt(
            Reason.SCHEMA_CHANGE,
            f"At version {self.commit.id}, {self.table} lost the hidden column {_listed(swap.lost)} and gained "
            f"{_listed(gained)}. The table does not show whether that is a rename, so nothing of it was published. "
            f"If the values are the same, add {self._named(gained)} to {swap.rules_of_lost[0].place}. "
            f"If they are others, take {lifted}; the old values stay hidden. Then restart the connector.",
        )

    def _named(self, paths: Sequence[Path]) -> str:
        return _listed([(self.table, *path) for path in paths])


class _Swap:
    """The commonest case: hidden columns have gone, and others have come. A change to the rules alone answers it."""

    def __init__(self, last: Fields, now: Fields, rules: Rules) -> None:
        self._last = last
        self.lost = [path for path in last.rules if path not in now.rules and _hiding_rules(last, [path])]
        self.rules_of_lost = [rules.all[key] for key in _hiding_rules(last, self.lost) if key in rules.all]
        self._is_lifted = bool(self.lost) and not self.rules_of_lost
        self._is_restated = bool(self.lost) and _has_new_rule_for_a_gained_path(last, now)

    @property
    def can_be_lifted(self) -> bool:
        """Removing a glob would publish other columns too."""
        return bool(self.rules_of_lost) and not any(is_glob(rule.pattern) for rule in self.rules_of_lost)

    def settles(self, path: Path) -> bool:
        """Once the operator has said what became of the hidden columns, those that kept their names are public."""
        if path in self._last.rules:
            return path not in self._last.hidden and (self._is_lifted or self._is_restated)
        return self._is_lifted


def _hiding_rules(fields: Fields, paths: Iterable[Path]) -> list[str]:
    """The keys of the rules that hide any of these paths, each once."""
    keys = (key for path in paths for key in fields.rules[path])
    return list(dict.fromkeys(filter(hides, keys)))


def _has_new_rule_for_a_gained_path(last: Fields, now: Fields) -> bool:
    """A glob does not count, since it can match without the operator having looked at the column."""
    gained = [path for path in now.rules if path not in last.rules]
    new = set(_hiding_rules(now, gained)) - set(_hiding_rules(last, last.rules))
    return not all(map(is_glob, new))


def _listed(paths: Sequence[Path]) -> str:
    more = f" and {len(paths) - _LISTED:,} more" if len(paths) > _LISTED else ""
    return ", ".join(".".join(path) for path in paths[:_LISTED]) + more
