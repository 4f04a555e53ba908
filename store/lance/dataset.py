"""One branch of a Lance dataset and its versions, read straight from the manifest files."""

from __future__ import annotations

import copy
import hashlib
import threading
from bisect import bisect_left
from collections.abc import Collection, Iterator, Sequence
from functools import cached_property
from operator import attrgetter
from typing import Any
from weakref import WeakValueDictionary

import lance
from cachetools import LRUCache
from google.protobuf.message import DecodeError

from ..concurrently import for_each
from ..errors import Gap, Halt, Reason, corrupt
from ..storage import Storage, normalize
from ..storage_errors import Missing
from . import protos
from .backlog import Backlog, Parsed
from .fragment import Bases, Fragment
from .handles import open_handle
from .manifest import Transaction, operation_details, parse_manifest, parse_transaction
from .mem_wal import Generation, unmerged_generations
from .schema import Field, aliased, describe, ids_by_path

DETACHED = 1 << 63
_NEWEST_FIRST = (1 << 64) - 1
_DELETION_FILES = 1
_STABLE_ROW_IDS = 2
_CACHED_VERSIONS = 4
_VERSIONS_AT_ONCE = 32
_PREFIX_BYTES = 512
_WIDE_FIELDS = 32
_OLD_PYLANCE = int(lance.__version__.partition(".")[0]) < 15
_ID, _ROWS = attrgetter("id"), attrgetter("rows")


def version_in(file_name: str) -> int | None:
    """The number in a manifest's name. None for any other file, and for a detached version."""
    stem = file_name.removesuffix(".manifest")
    if not stem.isdigit():
        return None
    return _NEWEST_FIRST - int(stem) if len(stem) == 20 else int(stem)


class Dataset:
    """A Lance dataset at `root`. `branch` is one of its Lance branches, or None for main.

    A branch refers to its inherited files by the absolute base paths that its writer saw. Those paths are
    rebased onto `root`, except for the ids in `foreign`, which belong to other datasets.
    """

    def __init__(
        self, storage: Storage, root: str, branch: str | None = None, foreign: Collection[int] = ()
    ) -> None:
        self.storage, self.root, self.branch = storage, root, branch
        self.location = f"{root}/tree/{branch}" if branch else root
        self.manifests = f"{self.location}/_versions"
        self._foreign = foreign
        self._inverted_names: bool | None = None
        self._lock = threading.Lock()
        # `_versions` keeps the last few alive; `_in_use` also finds those that something else still holds.
        self._versions = LRUCache[int, Version](_CACHED_VERSIONS)
        self._in_use: WeakValueDictionary[int, Version] = WeakValueDictionary()
        self._latest: Version | None = None  # It is kept alive too.
        self._backlog = Backlog(storage.caches.backlogs)
        self._last_parsed: tuple[Bases, dict[bytes, Fragment]] = ({}, {})
        self._schemas: dict[tuple[bytes, ...], tuple[list[bytes], tuple[Field, ...]]] = {}

    def version(self, number: int) -> Version:
        """Returns a version, from the cache if possible. Raises `Gap` if it has been removed."""
        with self.storage.caches.reading[self.location, number]:
            return self._version(number)

    def _version(self, number: int) -> Version:
        with self._lock:
            if version := self._versions.get(number):
                return version
            version = self._in_use.get(number)
            if version is None and (kept := self._backlog.get(number)):
                version = Version(self, number, kept)
        version = version or self.read(number)
        if version is None:
            self.storage.require_root()
            raise Gap(f"Version {number} of {self.location} no longer exists: a cleanup removed it.")
        return self.remember(version)

    def remember(self, version: Version) -> Version:
        with self._lock:
            self._versions[version.number] = self._in_use[version.number] = version
        return version

    def remember_latest(self, version: Version) -> None:
        self._latest = self.remember(version)

    def release(self) -> None:
        """Lets go of the versions and their parsed fragments, to make room for those of other tables."""
        with self._lock:
            self._versions.clear()
            self._latest, self._last_parsed = None, ({}, {})

    def keep(self, version: Version) -> None:
        """Keeps a version of a backlog until `forget_backlog`, unless the source's backlogs fill their budget."""
        with self._lock:
            self._backlog.put(version.number, version.parsed)

    def forget_backlog(self) -> None:
        with self._lock:
            self._backlog.clear()

    def clear_cache(self) -> None:
        with self._lock:
            self._versions.clear()
            self._in_use.clear()
            self._backlog.clear()
            self._inverted_names = None

    def read(self, number: int) -> Version | None:
        """Reads a version from storage, bypassing the cache. Returns None if it does not exist."""
        # A manifest is named by its version number or by that number inverted. A table can be migrated from one
        # scheme to the other, so a miss tries both.
        for inverted_names in (False, True) if self._inverted_names is False else (True, False):
            data = self.storage.read(self._path(number, inverted_names))
            if data is not None:
                if number < DETACHED:
                    self._inverted_names = inverted_names
                return Version(self, number, data)
        return None

    def read_each(self, numbers: Sequence[int]) -> Iterator[Version]:
        """Yields those of the versions that exist. From object storage, several are fetched at once."""
        remote = self.storage.remote
        at_once = _VERSIONS_AT_ONCE if remote else 1
        for start in range(0, len(numbers), at_once):
            yield from filter(
                None, for_each(numbers[start : start + at_once], self.read, remote=remote).values()
            )

    def probe(self, number: int) -> bytes | None:
        """A manifest's bytes, in one request. It looks only under the kind of name that was last found."""
        return self.storage.read(self._path(number, self._inverted_names is not False))

    def has(self, number: int) -> bool:
        schemes = (True, False) if self._inverted_names is None else (self._inverted_names,)
        return any(self.storage.exists(self._path(number, scheme)) for scheme in schemes)

    def latest(self) -> int | None:
        """The greatest version number, or None where there is no dataset."""
        blank = protos.Manifest(version=1).SerializeToString()
        try:
            with self.storage.translating(self.manifests):
                return open_handle(self.storage, self.location, 1, blank).latest_version
        except Missing:
            return None

    def numbers(self) -> list[int]:
        """Every version that still exists, oldest first."""
        numbers = map(version_in, self.storage.list(self.manifests))
        return sorted(number for number in numbers if number is not None)

    def _path(self, number: int, inverted_names: bool) -> str:
        if number >= DETACHED:
            return f"{self.manifests}/d{number}.manifest"
        return f"{self.manifests}/{f'{_NEWEST_FIRST - number:020}' if inverted_names else number}.manifest"

    def rebase(self, base: Any) -> str:
        """Returns where a base path is now, given that the dataset may have been moved or mounted elsewhere."""
        path = normalize(base.path)
        if not self.branch or not base.is_dataset_root or base.id in self._foreign:
            return path
        if base.name and not path.endswith(f"/tree/{base.name}"):
            # A base that a writer added. Those of a branch have the parent branch's name, or none.
            return path
        # The base is this dataset's root or one of its branches, seen from somewhere else.
        own_name = "/" + self.root.rpartition("/")[2]
        if path.endswith(own_name):
            return self.root
        _, found, branch = path.rpartition(f"{own_name}/tree/")
        if not found:
            _, found, branch = path.rpartition("/tree/")
        return f"{self.root}/tree/{branch}" if found else self.root

    def parse_fragments(self, raw_fragments: Sequence[bytes], bases: Bases) -> list[Fragment]:
        """Parses a version's fragments, reusing the objects of the version that was parsed last."""
        known_bases, known = self._last_parsed
        if known_bases != bases:
            known = {}
        # Fragments are looked up by a prefix, because hashing all the row ids of a large fragment takes longer
        # than parsing it.
        fragments = [
            found if (found := known.get(raw[:_PREFIX_BYTES])) and found.raw == raw else Fragment(raw, bases)
            for raw in raw_fragments
        ]
        self._last_parsed = bases, {fragment.raw[:_PREFIX_BYTES]: fragment for fragment in fragments}
        self.storage.caches.metadata.use(self, len(fragments) + 1)
        return fragments

    def schema(
        self, raw_fields: tuple[bytes, ...], data_format: bytes, number: int
    ) -> tuple[list[bytes], tuple[Field, ...]]:
        """Returns the aliased and the parsed fields.

        `number` must be a version with these fields, because Lance opens its manifest for dictionary columns.
        """
        if (found := self._schemas.get(raw_fields)) is None:
            with self.storage.translating(f"the schema of {self.location}"):
                renamed = aliased(raw_fields)
                manifest = protos.Manifest(fields=renamed, version=number, data_format=data_format)
                arrow = open_handle(self.storage, self.location, number, manifest.SerializeToString()).schema
                found = self._schemas[raw_fields] = renamed, describe(raw_fields, arrow)
        return found


class Version:
    """One manifest: a schema and a list of fragments."""

    #: True for the result of `without_appended` or `with_fragments`, which lacks some of the rows that its `number` has.
    is_cut = False

    def __init__(self, dataset: Dataset, number: int, data: bytes | Parsed) -> None:
        self.dataset, self.number = dataset, number
        self.label = f"version {number} of {dataset.location}"
        parsed = parse_manifest(data, number, self.label) if isinstance(data, bytes) else data
        self._proto, self._raw_fragments, self._inline_transaction = parsed
        self._full_handle: tuple[int, lance.LanceDataset] | None = None
        self.stable_row_ids = bool(self._proto.reader_flags & _STABLE_ROW_IDS)
        self.created_at: int = self._proto.timestamp.seconds * 1_000_000 + self._proto.timestamp.nanos // 1000

    @property
    def parsed(self) -> Parsed:
        return self._proto, self._raw_fragments, self._inline_transaction

    @cached_property
    def fingerprint(self) -> str:
        """Distinguishes this version from one with the same number in a recreated dataset."""
        made = self._proto.timestamp.SerializeToString() + str(self._proto.transaction_file).encode()
        return hashlib.sha256(made).hexdigest()[:24]

    @property
    def file_format(self) -> str:
        """The version of Lance's file format that the table is written in, such as `2.1`."""
        return protos.DataFormat.FromString(self._proto.data_format).version

    @property
    def writer(self) -> tuple[str, str]:
        """The library that committed this version, and its release, as in `("lance", "10.0.0-beta.6")`."""
        writer = self._proto.writer
        return (
            writer.library,
            f"{writer.version}-{writer.prerelease}" if writer.prerelease else writer.version,
        )

    def unmerged_generations(self) -> frozenset[Generation]:
        """What waits in the table's MemWAL, and is not in this version. Without a MemWAL, nothing is read."""
        if not self._proto.HasField("mem_wal"):
            return frozenset()
        return unmerged_generations(self.dataset.storage, self.dataset.location, self._proto.mem_wal)

    @property
    def fragment_count(self) -> int:
        return len(self._raw_fragments)

    @cached_property
    def digest(self) -> str:
        """Equal only for versions with the same schema, data files and deletion files. It parses no fragment."""
        proto = self._proto
        bases = [base.SerializeToString() for base in proto.base_paths]
        return hashlib.sha256(b"\0".join([*proto.fields, *bases, *self._raw_fragments])).hexdigest()[:32]

    def without_appended(self, fragments: int) -> Version:
        """This version with only its first so many fragments. Lance lists appended fragments last."""
        if fragments >= self.fragment_count:
            return self
        return self._with_raw_fragments(self._raw_fragments[:fragments])

    def with_fragments(self, fragments: list[Fragment]) -> Version:
        """This version's schema over other fragments, which come from versions that are read like it."""
        other = self._with_raw_fragments([fragment.raw for fragment in fragments])
        other.fragments = fragments
        return other

    def is_read_like(self, other: Version) -> bool:
        """Whether a fragment of either version reads the same in the other."""
        ours, theirs = self._proto, other._proto
        same_format = (ours.data_format, self._layout_flags) == (theirs.data_format, other._layout_flags)
        return same_format and self.fields == other.fields and self.bases == other.bases

    @property
    def _layout_flags(self) -> int:
        return self._proto.reader_flags & ~_DELETION_FILES

    def _with_raw_fragments(self, fragments: list[bytes]) -> Version:
        cut = copy.copy(self)
        for name, attribute in vars(Version).items():
            if isinstance(attribute, cached_property):
                vars(cut).pop(name, None)
        cut._raw_fragments, cut.is_cut = fragments, True
        cut._full_handle = None
        return cut

    @cached_property
    def metadata(self) -> dict[str, str]:
        return {entry.key: entry.value.decode(errors="replace") for entry in self._proto.schema_metadata}

    @cached_property
    def config(self) -> dict[str, str]:
        return {entry.key: entry.value.decode(errors="replace") for entry in self._proto.config}

    @cached_property
    def bases(self) -> Bases:
        listed = {
            base.id: (self.dataset.rebase(base), base.is_dataset_root) for base in self._proto.base_paths
        }
        return {None: (self.dataset.location, True), **listed}

    @cached_property
    def fragments(self) -> list[Fragment]:
        try:
            fragments = self.dataset.parse_fragments(self._raw_fragments, self.bases)
        except DecodeError as error:
            raise corrupt(f"Cannot decode the fragments of {self.label}: {error}") from error
        self._raw_fragments = [fragment.raw for fragment in fragments]  # Versions then share one copy.
        return fragments

    def fragment(self, id: int) -> Fragment:
        """Returns the fragment with this id. Lance usually lists them by ascending id, so bisection is tried
        first.
        """
        fragments = self.fragments
        at = bisect_left(fragments, id, key=_ID)
        return fragments[at] if at < len(fragments) and fragments[at].id == id else self._by_id[id]

    @cached_property
    def _by_id(self) -> dict[int, Fragment]:
        return {fragment.id: fragment for fragment in self.fragments}

    @cached_property
    def rows(self) -> int:
        return sum(map(_ROWS, self.fragments))

    @cached_property
    def _schema(self) -> tuple[list[bytes], tuple[Field, ...]]:
        proto = self._proto
        if proto.reader_flags & ~protos.KNOWN_FLAGS:
            raise Halt(
                Reason.UNKNOWN_FORMAT, f"A newer Lance wrote {self.label}. Upgrade omnifeed and pylance."
            )
        if proto.reader_flags & protos.INLINE_DELETIONS and _OLD_PYLANCE:
            raise Halt(
                Reason.UNKNOWN_FORMAT,
                f"pylance {lance.__version__} cannot read the inline deletions of {self.label}. Install pylance 15.",
            )
        if not proto.data_format:  # Such manifests may lack the counts of their rows, or have them wrong.
            raise Halt(
                Reason.UNKNOWN_FORMAT,
                f"A Lance older than 0.16 wrote {self.label}. "
                "Commit to the table with a newer one, and start from a snapshot.",
            )
        try:
            return self.dataset.schema(tuple(proto.fields), proto.data_format, self.number)
        except Missing as missing:
            self.dataset.storage.require_root()
            raise Gap(f"A cleanup removed {self.label} while it was being read.") from missing

    @property
    def fields(self) -> tuple[Field, ...]:
        return self._schema[1]

    @cached_property
    def fields_and_leaves(self) -> tuple[Field, ...]:
        """What a key can name: the columns, each followed by its `leaves`, such as `owner.id`."""
        return tuple(each for field in self.fields for each in (field, *field.leaves))

    def fields_for_key(self, key: Collection[str]) -> tuple[Field, ...]:
        """The columns of images. A key field inside a struct is a column too, since a key is made of columns."""
        inner = [leaf for field in self.fields for leaf in field.leaves if leaf.name in key]
        return (*inner, *self.fields) if inner else self.fields

    @cached_property
    def field_ids(self) -> dict[tuple[str, ...], int]:
        """The id of every field at any depth, in the schema's order, by its path of Lance's own names.

        A path includes the names of a list's item and of a map's entries, as in `("roles", "entries", "value")`.
        """
        return ids_by_path(self._proto.fields)

    @cached_property
    def transaction(self) -> Transaction | None:
        """The transaction that made this version, or None if it is missing or unreadable."""
        name, dataset = self._proto.transaction_file, self.dataset
        if self._inline_transaction or not name:
            return self._inline_transaction
        data = dataset.storage.read(f"{dataset.location}/_transactions/{name}")
        return parse_transaction(data) if data else None

    @property
    def is_clone(self) -> bool:
        """Whether it begins a shallow clone or a branch, and so has its rows from elsewhere."""
        return self.transaction is not None and self.transaction.operation == "clone"

    def operation_details(self) -> bytes | None:
        """The unparsed operation of its transaction. That can be large, so it is read again and not kept."""
        proto, dataset = self._proto, self.dataset
        for section in ("transaction_section", "former_transaction_section"):
            if proto.HasField(section):
                data = dataset.probe(self.number)
                return operation_details(data, getattr(proto, section)) if data else None
        data = dataset.storage.read(f"{dataset.location}/_transactions/{proto.transaction_file}")
        return operation_details(data) if data else None

    def open_fragments(self, fragments: Sequence[Fragment], *, deletions: bool) -> lance.LanceDataset:
        """Opens a pylance dataset of only these fragments, with aliased columns, no indexes and no stable row ids."""
        flags = self._proto.reader_flags & ~_STABLE_ROW_IDS
        manifest = protos.Manifest(
            fields=self._schema[0],
            fragments=[f.without_row_ids(deletions=deletions) for f in sorted(fragments, key=lambda f: f.id)],
            version=self._handle_number,
            reader_flags=flags,
            writer_flags=flags,  # Lance rejects some flags unless they are set for both.
            data_format=self._proto.data_format,
            base_paths=self._proto.base_paths,
        )
        return self._open(manifest)

    @property
    def full_handle(self) -> lance.LanceDataset:
        """A pylance dataset of the whole version, with its indexes."""
        renewals = self.dataset.storage.login.renewals  # A handle keeps the login that opened it.
        if self._full_handle is None or self._full_handle[0] != renewals:
            manifest = protos.Manifest()
            manifest.CopyFrom(self._proto)
            manifest.fragments.extend(self._raw_fragments)
            self._full_handle = renewals, self._open(manifest)
        return self._full_handle[1]

    def _open(self, manifest: Any) -> lance.LanceDataset:
        for base in manifest.base_paths:
            base.path = self.bases[base.id][0]
        dataset = self.dataset
        return open_handle(
            dataset.storage,
            dataset.location,
            manifest.version,
            manifest.SerializeToString(),
            overlays=self._overlays,
            wide=len(self._proto.fields) >= _WIDE_FIELDS,
        )

    @cached_property
    def _handle_number(self) -> int:
        """Lance makes a request to find the name of a version's manifest, unless the version is detached.

        It opens that manifest only for a table with a dictionary column, in any file format.
        """
        return self.number if any(b"dict:" in field for field in self._schema[0]) else self.number | DETACHED

    @cached_property
    def _overlays(self) -> bool:
        return self._proto.reader_flags >= 64 and any(fragment.has_overlays for fragment in self.fragments)
