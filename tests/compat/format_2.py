"""Looks into checkpoints of format 2 and later without the product's code, and without a list of their fields."""

import json
from functools import reduce
from operator import xor
from zlib import crc32

from tests.compat import format_1

ROOT = "checkpoint"
#: The objects whose keys are data, such as the names of tables, and not the names of fields.
_MAPS = {"lines", "streams", "rules", "counts", "reserved", "types", "ids", "branches"}
_SAME_OBJECTS = {"bridge": "commit", "former": "columns", "former_filters": "filters"}


def sealed(records):
    """{key: text} with the root last, and with the checksum that fits the other records."""
    parts, root = {k: v for k, v in records.items() if k != ROOT}, json.loads(records[ROOT])
    if "checksum" not in root:
        return records
    checksum = reduce(xor, (crc32(value.encode()) for value in parts.values()))
    return parts | {ROOT: json.dumps(root | {"checksum": checksum})}


def joined(records):
    """{key: text} as one parsed value, which is how a position holds a checkpoint."""
    parsed = {key: json.loads(value) for key, value in records.items()}
    whole = parsed.pop(ROOT)
    if whole.pop("checksum", None) is None:
        return whole
    for part in parsed.values():
        del part["format_version"]

    def named(prefix):
        return {key.removeprefix(prefix): part for key, part in parsed.items() if key.startswith(prefix)}

    whole |= parsed["rules"] | {"lines": named("position:"), "streams": named("stream:")}
    if whole["format_version"] >= 3:
        whole["branches"] = named("branch:")
    return whole


def with_fields_of(recorded, found, name=None):
    """`found` without the fields that later releases have added to `recorded`."""
    if name == "sql" and found.replace("`", "") == recorded.replace("`", ""):
        return recorded  # A filter means the same whether or not its columns are quoted.
    if isinstance(recorded, list) and isinstance(found, list) and len(recorded) == len(found):
        return [with_fields_of(*pair) for pair in zip(recorded, found, strict=True)]
    if not (isinstance(recorded, dict) and isinstance(found, dict)):
        return found
    if name in _MAPS:
        return {key: with_fields_of(recorded.get(key), value) for key, value in found.items()}
    return {key: with_fields_of(recorded[key], found[key], key) for key in found if key in recorded}


def fields_in_use(value, name=ROOT):
    """The fields that are neither empty nor zero, such as `progress.shards`."""
    if isinstance(value, list):
        return set().union(*(fields_in_use(item, name) for item in value))
    if not isinstance(value, dict) or name == "bookmark":
        return set()
    found = set()
    for field, inner in value.items():
        if inner:
            is_map = field in _MAPS and isinstance(inner, dict)
            items = list(inner.values()) if is_map else inner
            found |= {f"{name}.{field}", *fields_in_use(items, _SAME_OBJECTS.get(field, field))}
    return found


def generations(checkpoint):
    opened = (line["open"] for line in checkpoint["lines"].values() if line["open"])
    return [transaction["generation"] for transaction in opened if transaction["generation"]]


def situations(checkpoint):
    """What a connector that resumes from this joined checkpoint has to finish, in words."""
    opened = [line["open"] for line in checkpoint["lines"].values() if line["open"]]
    found = set().union(*(format_1.situations(checkpoint | {"open": each}) for each in opened or [None]))
    if len(opened) > 1:
        found.add("several open transactions")
    for generation in generations(checkpoint):
        found.add("shards at work" if generation["open"] else "shards to be fenced")
    for stream in checkpoint["streams"].values():
        progress = stream["progress"]
        if progress and progress["order"] == "storage" and stream["after"]:
            found.add(
                "after the shards" if progress["shards"] == [] else "part of a snapshot in storage order"
            )
        if stream["phase"] == "repair" and stream["reason"] == "gap":
            found.add("diffing after a gap")
    return found | _situations_of_format_3(checkpoint)


def _situations_of_format_3(checkpoint):
    found = set()
    for name in checkpoint.get("branches", ()):
        found.add(
            "inside a branch's commit" if checkpoint["lines"][name]["open"] else "between a branch's commits"
        )
    if checkpoint.get("merges"):
        found.add("a merge to be announced")
    for stream in checkpoint["streams"].values():
        if incremental := stream.get("incremental"):
            found.add("between chunks" if incremental["last_key"] else "before the first chunk")
    return found
