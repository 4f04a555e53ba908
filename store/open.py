"""Detects what kind of source a path or URI names."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from urllib.parse import unquote

from .errors import Halt, NoSource, OmnifeedError, Reason, UsageError
from .graph.format_version import USE_THE_SERVER
from .graph.graph import Graph
from .login import Login
from .many.finders import FileFinder, ServerFinder
from .many.pattern import Pattern
from .many.sources import ManySources
from .model import MAIN, DefaultKeys, Source
from .plain.catalog import CATALOG, Catalog
from .plain.folder import open_plain
from .plain.keys import Keys, NamedKeys
from .storage import Storage, is_empty_folder, normalize, require_path, root_entries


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


def name_of_many(root: str) -> str:
    """The folder in which the `*` is, or `graphs` for a server."""
    return source_name(Pattern.of(root).parent or "/")


def is_pattern(root: str, options: SourceOptions) -> bool:
    """Whether a normalized URI stands for many sources. A path that exists as it is written does not."""
    if "*" not in root or _is_server(root):
        return "*" in root
    if "://" not in root:
        return not os.path.lexists(root)
    try:
        return not Storage(root, options.storage_options).list(root)
    except OmnifeedError:  # Opening the source meets the same error, and reports it.
        return True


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
    if is_pattern(root, options):
        return _open_many(root, options)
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
    storage = Storage(root, options.storage_options)
    entries = _entries_of(storage)
    if _is_graph(storage, entries):
        if options.key:
            raise UsageError(f"{root} is a graph, whose key is always `id`. Remove source.key.")
        return Graph(storage, name, options.branch)
    return open_plain(storage, name, entries, options.branch, _keys(options))


def _open_many(root: str, options: SourceOptions) -> Source:
    pattern, name = Pattern.of(root), name_of_many(root)
    if _is_server(root):
        return ManySources(_server_finder(root, pattern, options), name, options.branch, None)
    defaults = DefaultKeys()
    storage = Storage(pattern.parent, options.storage_options)
    finder = FileFinder(pattern, storage, partial(_open_one_of_many, options, defaults))
    return ManySources(finder, name, options.branch, defaults)


def _server_finder(root: str, pattern: Pattern, options: SourceOptions) -> ServerFinder:
    from .server.http import Client
    from .server.source import Server

    client = Client(root, options.token, options.ca_file, options.timeout)
    if pattern.inside or not pattern.parent.endswith("/graphs"):
        raise UsageError("A `*` can stand only for a server's graphs. Write https://HOST/graphs/*.")
    open_graph = partial(Server, branch=options.branch, needs_type_ids=options.needs_type_ids)
    return ServerFinder(pattern, client, open_graph)


def _open_one_of_many(options: SourceOptions, defaults: DefaultKeys, storage: Storage, name: str) -> Source:
    """`source.key` is for the plain tables among them."""
    entries = _entries_of(storage)
    if is_empty_folder(entries):  # It may yet become any kind.
        raise NoSource(f"{storage.root} is empty or missing. Check the volume, or remove what is left of it.")
    if _is_graph(storage, entries):
        return Graph(storage, name, options.branch)
    keys = replace(_keys(options), defaults=defaults, source=name)
    return open_plain(storage, source_name(storage.root), entries, options.branch, keys)


def _entries_of(storage: Storage) -> list[str]:
    entries = root_entries(storage)
    if "__clone" in entries:
        raise Halt(
            Reason.UNKNOWN_FORMAT,
            f"{storage.root} is an overlay on another graph, so its files are not the whole of it. {USE_THE_SERVER}",
        )
    return entries


def _keys(options: SourceOptions) -> Keys:
    return Keys([options.key] if isinstance(options.key, str) else options.key, options.key_is_optional)


def _is_graph(storage: Storage, entries: Sequence[str]) -> bool:
    """A LanceDB folder can have a `__manifest` too, which is Lance's catalog of namespaces."""
    if CATALOG not in entries:
        return False
    if "nodes" in entries:
        return True
    has_tables = any(entry.endswith(".lance") and entry[0] not in "_." for entry in entries)
    return not (has_tables or Catalog(storage).is_lances())
