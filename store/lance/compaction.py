"""The proof that two versions of a table differ only by compaction."""

import re

import pyarrow as pa

from ..errors import Gap
from ..model import BLOB, holds_blobs
from .dataset import DETACHED, Version

_MAX_STEPS = 1024
# Earlier releases, and the betas of this one, damage the blobs around an empty or a null one when they compact, in
# every file format. See lance-format/lance#7955 and #8069.
_KEEPS_BLOBS_SINCE = (10, 0, 0)
_RELEASE = re.compile(r"(\d+)\.(\d+)\.(\d+)(-.+)?")


def only_compacted(before: Version, after: Version) -> bool:
    """True if each version from `after` back to `before` is a `Rewrite` or changes no fragment.

    This trusts the writer that a `Rewrite` preserved the values, except where one is known not to. The answer is
    False after any other change to the fragments or the schema, and if a transaction or a version in between cannot
    be read.
    """
    if before.dataset.root != after.dataset.root or before.is_cut or after.is_cut:
        return False
    version = after
    for _ in range(_MAX_STEPS):
        parent = _parent(version, before, after)
        if parent is None or not _keeps_values(parent, version):
            return False
        if parent is before or _same_contents(before, parent):
            return True
        version = parent
    return False


def _parent(version: Version, before: Version, after: Version) -> Version | None:
    """The next version on the way back from `after` to `before`. None if it is unknown, gone or past `before`."""
    if version.number < DETACHED:
        number = version.number - 1
        if number < before.number < DETACHED:
            return None
    elif version.transaction:
        number = version.transaction.read_version
    else:
        return None
    if number == before.number and before.dataset.location == after.dataset.location:
        return before
    try:
        return after.dataset.version(number)
    except Gap:
        return None


def _keeps_values(parent: Version, version: Version) -> bool:
    if parent.fields != version.fields:
        return False
    if version.transaction and version.transaction.operation == "rewrite":
        return not (may_damage_blobs(version) or _fills_in_a_struct(parent, version))
    return same_fragments(parent, version)


def _same_contents(one: Version, other: Version) -> bool:
    return one.fields == other.fields and same_fragments(one, other)


def may_damage_blobs(rewritten: Version) -> bool:
    """Whether the table has blobs, and the writer of this compaction is not known to keep them."""
    if not any(holds_blobs(field.type) for field in rewritten.fields):
        return False
    library, release = rewritten.writer
    parts = _RELEASE.fullmatch(release)
    if library != "lance" or parts is None:
        return True
    numbers, is_prerelease = tuple(map(int, parts.group(1, 2, 3))), bool(parts[4])
    return numbers <= _KEEPS_BLOBS_SINCE if is_prerelease else numbers < _KEEPS_BLOBS_SINCE


def _fills_in_a_struct(parent: Version, rewritten: Version) -> bool:
    """Whether a struct column that no file held, and so read as null, may have been written out.

    File format 2.0 has no null structs, and an older Lance writes a struct of nulls in their place.
    """
    structs = [field for field in parent.fields if pa.types.is_struct(field.type) and field.type != BLOB]
    if not structs:
        return False
    kept = {fragment.files for fragment in rewritten.fragments}
    gone = (fragment for fragment in parent.fragments if fragment.files not in kept)
    return any(not fragment.holds(field.ids) for fragment in gone for field in structs)


def same_fragments(one: Version, other: Version) -> bool:
    return len(one.fragments) == len(other.fragments) and all(
        a.same_as(b) for a, b in zip(one.fragments, other.fragments, strict=True)
    )
