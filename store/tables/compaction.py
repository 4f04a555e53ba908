"""The proof that two versions of a table differ only by compaction."""

from ..errors import Gap
from .dataset import DETACHED, Version

_MAX_STEPS = 1024


def only_compacted(before: Version, after: Version) -> bool:
    """True if each version from `after` back to `before` is a `Rewrite` or moved nothing.

    This takes the writer's word that a `Rewrite` kept the values. Anything else that moves a
    fragment or changes the schema, an unreadable transaction and a broken chain prove nothing.
    """
    if before.dataset.root != after.dataset.root:
        return False
    version = after
    for _ in range(_MAX_STEPS):
        transaction = version.transaction
        if version.number < DETACHED:
            number = version.number - 1
            if number < before.number < DETACHED:
                return False
        elif transaction:
            number = transaction.read_version
        else:
            return False
        try:
            same_line = before.dataset.location == after.dataset.location
            parent = before if same_line and number == before.number else after.dataset.version(number)
        except Gap:
            return False
        rewritten = transaction is not None and transaction.operation == "rewrite"
        if parent.fields != version.fields or not (rewritten or _same_fragments(parent, version)):
            return False
        if parent is before or (parent.fields == before.fields and _same_fragments(before, parent)):
            return True
        version = parent
    return False


def _same_fragments(one: Version, other: Version) -> bool:
    return len(one.fragments) == len(other.fragments) and all(
        a.same_as(b) for a, b in zip(one.fragments, other.fragments, strict=True)
    )
