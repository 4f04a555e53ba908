"""The branches and tags of a Lance dataset, as its ref files list them."""

import base64
import hashlib
from dataclasses import dataclass, field
from urllib.parse import quote, unquote

import orjson

from ..errors import corrupt
from ..model import MAIN
from ..storage import Storage


@dataclass(frozen=True)
class Ref:
    """A Lance branch. `witness` is a digest that changes when the branch is deleted and recreated."""

    name: str
    witness: str
    metadata: dict[str, str] = field(default_factory=dict, compare=False)
    #: The branch that it was made from, and the version there.
    parent: str = field(default=MAIN, compare=False)
    parent_version: int = field(default=0, compare=False)


def ref_names(storage: Storage, root: str) -> list[str]:
    names = storage.list(f"{root}/_refs/branches")
    return [unquote(name.removesuffix(".json")) for name in names if name.endswith(".json")]


def ref_path(root: str, name: str) -> str:
    return f"{root}/_refs/branches/{quote(name, safe='')}.json"


def read_ref(storage: Storage, root: str, name: str) -> Ref | None:
    path = ref_path(root, name)
    data = storage.read(path)
    if data is None:
        return None
    try:
        contents = orjson.loads(data)
        # Branches made before Lance gave them identifiers are told apart by when they were made.
        identifier = contents.get("identifier") or [contents["parentVersion"], contents["createAt"]]
        parent = contents.get("parentBranch") or MAIN, int(contents.get("parentVersion", 0))
        return Ref(name, digest(orjson.dumps(identifier)), dict(contents.get("metadata") or {}), *parent)
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise corrupt(f"Cannot decode the branch file {path}: {error}") from error


def read_tag(storage: Storage, root: str, name: str) -> tuple[str | None, int] | None:
    """The branch that a tag is on, which is None for main, and its version there."""
    folder = f"{root}/_refs/tags"
    file = next((file for file in storage.list(folder) if unquote(file) == f"{name}.json"), None)
    data = storage.read(f"{folder}/{file}") if file else None
    if data is None:
        return None
    try:
        contents = orjson.loads(data)
        branch = contents.get("branch")
        return None if branch == MAIN else branch, int(contents["version"])
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise corrupt(f"Cannot decode the tag file {folder}/{file}: {error}") from error


def digest(data: bytes) -> str:
    """SHA-256 as unpadded base64url, which is how OmniGraph spells its ids."""
    return base64.urlsafe_b64encode(hashlib.sha256(data).digest()).rstrip(b"=").decode()
