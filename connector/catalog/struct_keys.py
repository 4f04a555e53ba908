"""A plain table's key may lie inside a struct. Records then carry it as a column of its own, named like `owner.id`."""

from collections.abc import Iterator, Mapping, Sequence

from ...store.errors import UsageError
from ...store.model import Role
from ..state.checkpoint import Property
from .patterns import is_glob

_HIDING = ("exclude_properties", "mask", "hash")


def require_keys_in_clear(type: str, bound: Mapping[str, str], columns: Sequence[Property]) -> None:
    """Refuses a rule that names a key field, or a struct around one, since the key would show what it hides.

    As with any key, a rule such as `users.*` means only the rest. `columns` have their rules already.
    """
    for key in columns:
        if key.role is not Role.KEY or "." not in key.name:
            continue
        for rule in _rules_around(key.name, columns):
            setting, _, written = rule.partition(" ")
            if setting in _HIDING and not is_glob(bound.get(rule, "")):
                raise UsageError(
                    f"select.{setting} has {written!r}, which covers {type}.{key.name}. That is part of a key, which "
                    "records carry in clear. Name only the struct's other fields in the rule, or set source.key "
                    "to other columns."
                )


def _rules_around(name: str, columns: Sequence[Property]) -> Iterator[str]:
    """The rules of the field with this dotted name, and of each struct that holds it."""
    for column in columns:
        if not name.startswith(f"{column.name}."):
            continue
        yield from column.rules
        for field in column.fields:
            if f"{name}.".startswith(".".join([column.name, *field.path, ""])):
                yield from field.rules
