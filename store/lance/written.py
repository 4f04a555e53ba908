"""Finds the rows that a version's own transaction wrote. Its other rows were in the version before it, as they are."""

from google.protobuf.message import DecodeError

from . import protos
from .dataset import Version


def written_fragments(version: Version) -> list[int] | None:
    """The ids of the fragments with values that the transaction wrote. None unless it appends, updates or deletes."""
    operation = version.transaction.operation if version.transaction else None
    if operation == "delete":
        return []
    details = version.operation_details() if operation in ("append", "update") else None
    if details is None:
        return None
    try:
        names = _written_files(operation, details)
    except DecodeError:
        return None
    # A transaction's fragments have no ids yet, so they are known by their files.
    return [fragment.id for fragment in version.fragments if not names.isdisjoint(map(_name, fragment.files))]


def _written_files(operation: str | None, details: bytes) -> set[str]:
    if operation == "append":
        fragments = list(protos.Append.FromString(details).fragments)
    else:
        update = protos.Update.FromString(details)
        # An updated fragment has only lost rows, unless some of its columns were rewritten in place.
        fragments = [*update.new_fragments, *(update.updated_fragments if update.fields_modified else ())]
    return {_name(file.path) for fragment in fragments for file in fragment.files}


def _name(path: str) -> str:
    return path.rpartition("/")[2]
