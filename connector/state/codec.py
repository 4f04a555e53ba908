"""Stores a checkpoint as JSON. Every release must read what every earlier one wrote.

The stored names are all listed here, so renaming a field of a class cannot change the format. Format 1 had one open
transaction, beside `lines`. In format 2 each partition has its own, and `checkpoint_records` splits the whole up.
Format 3 only adds fields. It has a number of its own because a release that ignored them could publish hidden values.
"""

from collections import Counter
from functools import cache
from typing import Any

import orjson
from pydantic import TypeAdapter, ValidationError

from ...store.errors import Halt, Reason
from ...store.model import WHOLE, Commit, Identity
from ...store.remedies import RESET, Advice
from .branches import Branch, Merge
from .checkpoint import (
    Checkpoint,
    Evidence,
    Filter,
    Include,
    Incremental,
    Offset,
    OpenTransaction,
    Operand,
    Partitioning,
    Progress,
    Property,
    Stream,
    StructField,
    Topic,
    Verdicts,
    ViewPath,
)
from .generations import Generation, Shard, ShardProgress
from .layered import Layered

FORMAT_VERSION = 3


def _names(stored: str, **renamed: str) -> dict[str, str]:
    """Maps each stored name to its attribute, which has the same name unless it is `renamed`."""
    return {name: renamed.get(name, name) for name in stored.split()}


_NAMES: dict[type, dict[str, str]] = {
    Checkpoint: _names(
        "source route format seq serial newest replay_until lines streams rules hash_key_id requests location "
        "topic_template follows_namespaces branches branch_seq merges", lines="offsets"
    ),
    Identity: _names("kind id branch domain witness"),
    Offset: _names("commit bridge recheck open", open="transaction"),
    Commit: _names("id version created_at parent_id merged_parent_id branch actor bookmark"),
    OpenTransaction: _names("id commit counts done reserved generation"),
    Generation: _names("id collection producers progress_topic_id open events"),
    Shard: _names("start stop seq total_order collection_order"),
    ShardProgress: _names("start events dead_letters omitted"),
    Stream: _names(
        "kind name line public_id selected gone topic phase reason position after partial ops rules key columns "
        "former path filters former_filters size_limit progress key_schema_id partitioning evidence incremental "
        "key_prefix proven_rules",
        line="partition", gone="dropped", position="stale_since", after="resume_key", former="former_columns",
    ),
    Progress: _names("order rows published resumed_ms resumed_at shards"),
    Incremental: _names("reason deletes is_whole where last_key progress"),
    Topic: _names("name id partitions"),
    Property: _names(
        "name type nullable role id stable declared rules treatment fields operands", treatment="redaction"
    ),
    Operand: _names("written on_edge name type id stable exists"),
    StructField: _names("path rules treatment", treatment="redaction"),
    Filter: _names("written sql reads input"),
    Partitioning: _names("columns rules node node_topic node_key_prefix"),
    Evidence: _names("version created_at shape ids verdicts hidden_names spent_rules names"),
    Verdicts: _names("files public hidden rules"),
    Branch: _names("id seq complete recent merged head"),
    Merge: _names("source branch_id target commit version"),
    ViewPath: _names("written types root includes"),
    Include: _names("name path where order_by limit aggregate"),
}  # fmt: skip

#: The stored fields that hold a value of one of those classes, or a list of them.
_NESTED: dict[type, dict[str, type]] = {
    Checkpoint: {"source": Identity, "merges": Merge},
    Merge: {"commit": Commit},
    Offset: {"commit": Commit, "bridge": Commit, "open": OpenTransaction},
    OpenTransaction: {"commit": Commit, "generation": Generation},
    Stream: {
        "topic": Topic,
        "columns": Property,
        "former": Property,
        "path": ViewPath,
        "progress": Progress,
        "filters": Filter,
        "former_filters": Filter,
        "partitioning": Partitioning,
        "evidence": Evidence,
        "incremental": Incremental,
    },
    Incremental: {"progress": Progress},
    Property: {"fields": StructField, "operands": Operand},
    ViewPath: {"includes": Include},
    Evidence: {"verdicts": Verdicts},
}


class NewerCheckpoint(Halt):
    """A later release wrote it, so nothing may be written over it."""


def encode_checkpoint(checkpoint: Checkpoint) -> bytes:
    """The whole checkpoint as one value."""
    lines = {line_of(name): offset for name, offset in checkpoint.offsets.items()}
    return dump({"format_version": FORMAT_VERSION, **to_stored(checkpoint, lines=lines)})


def decode_checkpoint(data: bytes) -> Checkpoint:
    return from_stored(parse(data))


def encode_shard_progress(generation: str, progress: ShardProgress) -> bytes:
    return dump({"format_version": FORMAT_VERSION, "generation": generation, **to_stored(progress)})


def decode_shard_progress(data: bytes, generation: str) -> ShardProgress | None:
    """None if it is another generation's."""
    try:
        stored = orjson.loads(data)
        if stored["generation"] != generation:
            return None
        return ShardProgress(
            stored["start"], Counter(stored["events"]), Counter(stored["dead_letters"]), stored["omitted"]
        )
    except (KeyError, TypeError, ValueError) as error:
        raise Halt(
            Reason.TOPIC,
            "The topic of the shards' progress holds a record that omnifeed did not write.",
            Advice("Stop whatever else writes to it, then publish all current rows again with ", RESET, "."),
        ) from error


def parse(data: bytes) -> dict[str, Any]:
    """A stored value of a format that this release reads."""
    try:
        stored = orjson.loads(data)
    except orjson.JSONDecodeError as error:
        raise unreadable("it is not JSON") from error
    version = stored.get("format_version") if isinstance(stored, dict) else None
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise NewerCheckpoint(
            Reason.CHECKPOINT,
            f"The checkpoint has format version {version}, which a newer release of omnifeed wrote; this one "
            f"reads up to {FORMAT_VERSION}. Upgrade omnifeed.",
        )
    if version not in range(1, FORMAT_VERSION + 1):
        raise unreadable("it has no format version")
    return stored


def from_stored(stored: dict[str, Any]) -> Checkpoint:
    try:
        checkpoint = validator().validate_python(_attributes_of_checkpoint(stored))
        encode_checkpoint(checkpoint)
    except orjson.JSONEncodeError as error:
        raise unreadable("it holds a number that is too large") from error
    except ValidationError as error:
        problem = error.errors()[0]
        raise unreadable(f"{'.'.join(map(str, problem['loc']))[:100]}: {problem['msg']}") from error
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise unreadable("one of its parts is missing or of the wrong kind") from error
    if any(stream.selected and stream.topic is None for stream in checkpoint.streams.values()):
        raise unreadable("a stream has no topic")
    return checkpoint


@cache
def validator() -> TypeAdapter[Checkpoint]:
    return TypeAdapter(Checkpoint)


def _attributes_of_checkpoint(stored: dict[str, Any]) -> dict[str, Any]:
    offsets = {line or WHOLE: _attributes(Offset, offset) for line, offset in stored.get("lines", {}).items()}
    if stored["format_version"] == 1 and (open := stored.get("open")) is not None:
        offsets[open["line"] or WHOLE]["transaction"] = _attributes(OpenTransaction, open)
    streams = {id: _attributes_of_stream(stream) for id, stream in stored.get("streams", {}).items()}
    branches = {name: _attributes(Branch, branch) for name, branch in stored.get("branches", {}).items()}
    return _attributes(Checkpoint, stored) | {"offsets": offsets, "streams": streams, "branches": branches}


def _attributes_of_stream(stored: dict[str, Any]) -> dict[str, Any]:
    attributes = _attributes(Stream, stored)
    if snapshot := attributes.get("incremental"):
        snapshot["last_key"] = _key_from(snapshot.get("last_key"))
    return attributes | {
        "partition": stored.get("line") or WHOLE,
        "resume_key": _key_from(stored.get("after")),
    }


def _key_from(stored: str | None) -> bytes | None:
    return None if stored is None else bytes.fromhex(stored)


def _stored_key(key: bytes | None) -> str | None:
    return None if key is None else key.hex()


def _attributes(of: type, stored: Any) -> Any:
    """Stored JSON under the names of a class's attributes."""
    if stored is None or isinstance(stored, list):
        return stored and [_attributes(of, item) for item in stored]
    nested = _NESTED.get(of, {})
    return {
        attribute: _attributes(nested[name], stored[name]) if name in nested else stored[name]
        for name, attribute in _NAMES[of].items()
        if name in stored.keys()  # noqa: SIM118 - A value that is not a JSON object must fail here.
    }


def to_stored(value: object, **given: object) -> dict[str, Any]:
    """One level of a value under its stored names. `given` replaces fields."""
    if isinstance(value, Layered):
        return dict(value.items())
    if isinstance(value, Stream):
        given = {"line": line_of(value.partition), "after": _stored_key(value.resume_key)}
    elif isinstance(value, Incremental):
        given = {"last_key": _stored_key(value.last_key)}
    return {
        name: given[name] if name in given else getattr(value, at) for name, at in _NAMES[type(value)].items()
    }


def dump(value: object) -> bytes:
    return orjson.dumps(value, to_stored, orjson.OPT_PASSTHROUGH_DATACLASS)


def line_of(partition: str) -> str:
    """A partition's stored name, which is empty for the one that holds a whole source."""
    return "" if partition == WHOLE else partition


def unreadable(why: str) -> Halt:
    return Halt(
        Reason.CHECKPOINT,
        f"The last record of the checkpoint topic is no checkpoint ({why}).",
        Advice(
            "Stop whatever else writes to that topic, then publish all current rows again with ", RESET, "."
        ),
    )
