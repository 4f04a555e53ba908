"""Detects what kind of source a path or URI names."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from urllib.parse import unquote

from .errors import Halt, NoSource, Reason, UsageError
from .graph.format_version import USE_THE_SERVER
from .graph.graph import Graph
from .login import Login
from .model import MAIN, Source
from .plain.catalog import CATALOG, Catalog
from .plain.folder import open_plain
from .plain.keys import Keys, NamedKeys
from .storage import Storage, normalize, require_path
from .storage_errors import NoBucket, WrongEndpoint


@dataclass(frozen=True, repr=False)
class SourceOptions:
    """The options of every kind of source. Each kind takes those that apply to it, so a caller need not know the kind."""

    branch: str = MAIN
    key: NamedKeys = ()
    storage_options: Mapping[str, str] | Login[Mapping[str, str] | None] | None = None
    token: str | Login[str | None] | None = None
    ca_file: str | None = None
    timeout: float = 30.0
    #: Whether a table that has no key is read without one, instead of being refused.
    key_is_optional: bool = False
    #: Whether snapshot records show `Type.public_id`. A server has to search its history for it.
    needs_type_ids: bool = False


def source_name(uri: str | os.PathLike[str]) -> str:
    """The last part of the path, without `.omni` or `.lance`."""
    root = normalize(uri)
    name = root.rpartition("/")[2]
    stem, _, suffix = (unquote(name) if _is_server(root) else name).rpartition(".")
    return stem if stem and suffix.lower() in ("omni", "lance") else name


def has_random_access(uri: str) -> bool:
    """`Source.can_compare_any_commits` from the address alone, so that a command can refuse a source without reaching it."""
    return not _is_server(normalize(uri))


def open_source(
    uri: str | os.PathLike[str],
    *,
    branch: str = MAIN,
    key: NamedKeys = (),
    storage_options: Mapping[str, str] | None = None,
    token: str | None = None,
    ca_file: str | None = None,
    timeout: float = 30.0,
) -> Source:
    """Opens a graph, a Lance table, a LanceDB folder or an OmniGraph server for reading.

    `key` is for plain tables; `token`, `ca_file` and `timeout` (in seconds) are for servers.
    """
    return open_with(uri, SourceOptions(branch, key, storage_options, token, ca_file, timeout))


def open_with(uri: str | os.PathLike[str], options: SourceOptions) -> Source:
    """`open_source`, with the options that are not public too."""
    require_path(uri)
    root = normalize(uri)
    return (_open_server if _is_server(root) else _open_files)(root, source_name(uri), options)


def _is_server(root: str) -> bool:
    return root.startswith(("http://", "https://"))


def _open_server(root: str, name: str, options: SourceOptions) -> Source:
    from .server.source import Server  # The HTTP client is slow to import.

    return Server(
        root,
        name,
        options.branch,
        token=options.token,
        ca_file=options.ca_file,
        timeout=options.timeout,
        needs_type_ids=options.needs_type_ids,
    )


def _open_files(root: str, name: str, options: SourceOptions) -> Source:
    storage, branch, key = Storage(root, options.storage_options), options.branch, options.key
    try:
        entries = storage.list(root)
    except NoBucket as error:
        raise NoSource(str(error)) from error
    except WrongEndpoint as error:
        raise UsageError(str(error)) from error
    if "__clone" in entries:
        raise Halt(
            Reason.UNKNOWN_FORMAT,
            f"{root} is an overlay on another graph, so its files are not the whole of it. {USE_THE_SERVER}",
        )
    if _is_graph(storage, entries):
        if key:
            raise UsageError(f"{root} is a graph, whose key is always `id`. Remove source.key.")
        return Graph(storage, name, branch)
    key = [key] if isinstance(key, str) else key
    return open_plain(storage, name, entries, branch, Keys(key, options.key_is_optional))


def _is_graph(storage: Storage, entries: Sequence[str]) -> bool:
    """A LanceDB folder can have a `__manifest` too, which is Lance's catalog of namespaces."""
    if CATALOG not in entries:
        return False
    if "nodes" in entries:
        return True
    has_tables = any(entry.endswith(".lance") and entry[0] not in "_." for entry in entries)
    return not (has_tables or Catalog(storage).is_lances())
