"""A graph's branches: Lance branches of its manifest, listed by ref files or, from format 18, by main."""

from __future__ import annotations

import re

import orjson

from ..errors import corrupt
from ..lance.dataset import Dataset, Version
from ..lance.refs import Ref, digest, read_ref, ref_names
from ..model import MAIN
from ..storage import Storage
from .format_version import format_of, unexpected_layout

_LISTED_BY_MAIN = 18
_HIDDEN = (MAIN, "__schema_apply_lock__")
_SUFFIX = re.compile(r"(?<=[^/])\.[0-7][0-9A-HJKMNP-TV-Z]{25}$")
_RETIRED = "omnigraph.retired_manifest_branch"
_TOMBSTONE = "omnigraph.tombstone"
_ENTRY = "omnigraph.branch."
_PAIR = r"(\d+):([0-9a-f]{32})"
_ENTRY_VALUE = re.compile(
    rf"1\|(?P<identifier>{_PAIR}(:{_PAIR})*)\|(?P<parent>[^|]+)\|(?P<fork>\d+)\|\d+\|[^|]+"
)


def branch_name(ref_name: str) -> str:
    """Removes the ULID that later releases add to a ref's name so that a recreated branch gets new files."""
    return _SUFFIX.sub("", ref_name)


class Branches:
    """Lists and checks a graph's branches. Nothing is cached."""

    def __init__(self, storage: Storage) -> None:
        self._storage = storage
        self._root = f"{storage.root}/__manifest"

    def dataset(self, ref_name: str | None) -> Dataset:
        return Dataset(self._storage, self._root, ref_name)

    def live(self, only: str | None = None) -> dict[str, Ref]:
        """The branches other than main, by name."""
        branches: dict[str, Ref] = {}
        for ref in self._live_refs(only):
            other = branches.setdefault(branch_name(ref.name), ref)
            if other is not ref:
                raise corrupt(f"A branch of {self._root} is live twice, as {other.name} and as {ref.name}")
        return branches

    def _live_refs(self, only: str | None) -> list[Ref]:
        # An upgrade lists the branches in main and then removes the ref files, so those are read first.
        in_files = self._refs_in_files(only)
        main = self.newest(None)
        if main and lists_branches(main):
            return [ref for ref in listed_by(main) if is_wanted(ref.name, only) and self.is_ready(ref)]
        return in_files

    def _refs_in_files(self, only: str | None) -> list[Ref]:
        names = [name for name in ref_names(self._storage, self._root) if is_wanted(name, only)]
        return list(filter(None, map(self.in_file, names)))

    def in_file(self, ref_name: str) -> Ref | None:
        """None if the ref has no file, or is that of a deleted branch."""
        ref = read_ref(self._storage, self._root, ref_name)
        return ref if ref and _RETIRED not in ref.metadata else None

    def still_exists(self, ref: Ref, newest: Version | None = None) -> bool:
        """A cheap check that the branch exists, using its `newest` version if known. False means unknown."""
        if newest and lists_branches(newest):
            return _TOMBSTONE not in newest.config  # Deleting a branch begins with this mark.
        now = read_ref(self._storage, self._root, ref.name)
        return now is not None and now == ref and _RETIRED not in now.metadata

    def incarnations(self, branch: str) -> list[str | None]:
        """The refs under which a branch of this name has left files, deleted ones included, newest first."""
        if branch == MAIN:
            return [None]
        folder, slash, _ = branch.rpartition("/")
        names = self._storage.list(f"{self._root}/tree{slash}{folder}")
        refs = [f"{folder}{slash}{name}" for name in reversed(names)]
        return [ref for ref in refs if branch_name(ref) == branch]

    def is_ready(self, ref: Ref) -> bool:
        """Whether a listed branch can be read. It is listed before it has files, and briefly after its deletion."""
        newest = self.newest(ref.name)
        return newest is not None and _TOMBSTONE not in newest.config

    def newest(self, ref_name: str | None) -> Version | None:
        dataset = self.dataset(ref_name)
        number = dataset.latest()
        return dataset.read(number) if number else None


def lists_branches(manifest: Version) -> bool:
    """Whether it is in a format in which main's manifest lists the branches."""
    return format_of(manifest) >= _LISTED_BY_MAIN


def is_wanted(ref_name: str, only: str | None) -> bool:
    name = branch_name(ref_name)
    return name not in _HIDDEN and only in (None, name)


def listed_by(main: Version) -> list[Ref]:
    refs: list[Ref] = []
    for key, value in sorted(main.config.items()):
        if not key.startswith(_ENTRY) or value == "-":
            continue
        entry = _ENTRY_VALUE.fullmatch(value)
        if entry is None or ".." in key:
            raise unexpected_layout(main.label, f"the entry {key} has an unknown form")
        # The identifier is encoded as in a ref file, so that the witness stays the same after the upgrade that
        # removes those files.
        pairs = [[int(version), token] for version, token in re.findall(_PAIR, entry["identifier"])]
        witness = digest(orjson.dumps({"version_mapping": pairs}))
        refs.append(Ref(key.removeprefix(_ENTRY), witness, {}, entry["parent"], int(entry["fork"])))
    return refs
