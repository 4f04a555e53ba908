"""Read-only access to the files of a source, on a disk or in object storage."""

from __future__ import annotations

import copy
import functools
import os
import re
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import ParamSpec, TypeVar
from urllib.parse import quote, unquote, urlsplit

from lance.file import LanceFileSession

from .cache import Caches, SharedCache
from .errors import Halt, NoSource, OmnifeedError, Reason, Unreachable, UsageError
from .login import Login, LoginRenewed, as_login
from .storage_errors import (
    Missing,
    NoBucket,
    WrongEndpoint,
    describe,
    is_about_options,
    is_bodyless_400,
    translate,
)

# Lance would retry for minutes in silence. The connector retries too, and says so.
# OBJECT_STORE_CLIENT_MAX_RETRIES and OBJECT_STORE_CLIENT_RETRY_TIMEOUT override these inside Lance.
_RETRIES = {"client_max_retries": "3", "client_retry_timeout": "10"}

_ENDPOINT = ("aws_endpoint", "aws_endpoint_url", "endpoint", "endpoint_url")
_KEY_ID = ("aws_access_key_id", "access_key_id")
_TOKEN = ("aws_session_token", "aws_token", "session_token", "token")

_PLAIN = re.compile(r"[A-Za-z0-9_.=-]*")
_FOLDER_SESSIONS = 512
_FILE_SESSIONS = 32  # A file with an odd name, such as the ref of the branch `agent/7`, needs one to itself.
_SIGNED = re.compile(r"\?(.*&)?sig=")
_URL_SYNTAX = re.compile(r"[%#?]")
_UNOPENABLE = re.compile(r"[\x00-\x1f\x7f\ud800-\udfff]")

Options = Mapping[str, str] | None
_P = ParamSpec("_P")
_T = TypeVar("_T")


def require_path(source: object) -> None:
    """Refuses an object such as an open table, which is what a user of LanceDB has at hand."""
    if not isinstance(source, str | os.PathLike):
        raise UsageError(
            f"Give the source's path or URI, such as `table.uri`, and not a {type(source).__name__}."
        )


def normalize(uri: str | os.PathLike[str]) -> str:
    """An absolute path or a URI with a lower-case scheme, without a trailing slash."""
    text = os.fspath(uri).strip()
    scheme, found, rest = text.partition("://")
    if not found:
        return os.path.abspath(os.path.expanduser(text))
    if scheme.lower() == "file":
        return os.path.abspath(unquote(urlsplit(text).path))
    return f"{scheme.lower()}://{rest.rstrip('/')}"


def is_openable(path: str) -> bool:
    """Lance opens no path with a control character, or with bytes that are not UTF-8 (surrogates, to Python)."""
    return not _UNOPENABLE.search(path)


def is_empty_folder(entries: Iterable[str]) -> bool:
    """Hidden files do not count, nor does what a new volume starts with."""
    return all(entry.startswith(".") or entry == "lost+found" for entry in entries)


def _require_readable(root: str) -> None:
    """Refuses a URI that Lance would not take as it is meant, or through which it would write."""
    place = root.partition("?")[0]
    if root.startswith("s3+ddb://"):
        raise UsageError(
            "Through s3+ddb://, Lance writes to DynamoDB even to read, and omnifeed never writes to a source. "
            f"Use s3://{place.partition('://')[2].rstrip('/')}, which has the same files."
        )
    if _SIGNED.search(root):
        raise UsageError(
            f"The URI of {place} ends in a shared access signature, which Lance would "
            "ignore. Move it to azure_storage_sas_key in source.storage_options."
        )


def _again_after_renewal(request: Callable[_P, _T]) -> Callable[_P, _T]:
    @functools.wraps(request)
    def retrying(*args: _P.args, **kwargs: _P.kwargs) -> _T:
        try:
            return request(*args, **kwargs)
        except LoginRenewed:
            return request(*args, **kwargs)

    return retrying


def root_entries(storage: Storage) -> list[str]:
    """Lists a place that the settings name. A missing bucket or a wrong endpoint is then a mistake in those."""
    try:
        return storage.list(storage.root or "/")
    except NoBucket as error:
        raise NoSource(str(error)) from error
    except WrongEndpoint as error:
        raise UsageError(str(error)) from error


class Storage:
    """The files under `root`, and Lance's caches for them. Paths are normalized URIs."""

    def __init__(self, root: str, options: Options | Login[Options] = None) -> None:
        self.root = root
        self.remote = "://" in root
        if self.remote:
            _require_readable(root)
        self.login: Login[Options] = as_login(options)
        self.caches = Caches()
        #: Whether many sources or branches read it. They have one set of caches, so that memory does not grow with them.
        self.shares_caches = False
        # Lance closes a connection pool when its last handle is dropped, so one handle is kept alive.
        self.last_handle: object = None
        # A session holds connections. Each is kept with the login that it has.
        self._folder_sessions = SharedCache[tuple[Options, LanceFileSession]](_FOLDER_SESSIONS, lambda _: 1)
        self._file_sessions = SharedCache[tuple[Options, LanceFileSession]](_FILE_SESSIONS, lambda _: 1)

    @property
    def options(self) -> dict[str, str] | None:
        """The options for Lance, with the newest login."""
        return _with_defaults(self.login.value or {}) if self.remote else None

    @property
    def location(self) -> str:
        """The root, and the host of any endpoint that is given, since two stores can have a bucket of one name."""
        options = self.options or {}
        endpoint = next((options[key] for key in _ENDPOINT if key in options), "")
        host = endpoint.split("://")[-1].partition("/")[0].rpartition("@")[2].lower()
        return f"{self.root} on {host}" if host else self.root

    def fresh(self) -> Storage:
        """The same files with empty caches and I/O counters of their own, unless it shares those."""
        return copy.copy(self) if self.shares_caches else Storage(self.root, self.login)

    def under(self, name: str) -> Storage:
        """A folder of this one, with the same caches and connections."""
        inner = copy.copy(self)
        escaped = _URL_SYNTAX.sub(lambda found: quote(found[0]), name) if self.remote else name
        inner.root = f"{self.root}/{escaped}"
        return inner

    @_again_after_renewal
    def read(self, path: str) -> bytes | None:
        """The whole file, or None if the storage says that there is none."""
        try:
            with self.translating(path):
                if "://" not in path:
                    # Every idle poll asks for a file that is not there, so that error is not worth translating.
                    with suppress(FileNotFoundError), open(path, "rb", buffering=0) as file:
                        return file.read()
                    return None
                bucket, key = self._bucket(path)
                with tempfile.TemporaryDirectory(prefix="omnifeed-") as scratch:
                    target = Path(scratch, "file")
                    bucket.download_file(key, target)
                    return target.read_bytes()
        except Missing:
            return None

    @_again_after_renewal
    def read_range(self, path: str, start: int, length: int) -> bytes:
        """Part of a file. Raises `Missing` if there is no such file."""
        with self.translating(path):
            if "://" not in path:
                with open(path, "rb", buffering=0) as file:
                    return os.pread(file.fileno(), length, start)
            bucket, key = self._bucket(path)
            return bytes(bucket.read_range(key, start, length))

    @_again_after_renewal
    def exists(self, path: str) -> bool:
        try:
            with self.translating(path):
                if "://" not in path:
                    return bool(os.stat(path))
                bucket, key = self._bucket(path)
                return bucket.contains(key)
        except Missing:
            return False

    def changed_at(self, folder: str) -> int | None:
        """When a file last came into a folder on a disk, or left it. None if that cannot be told."""
        if "://" in folder:
            return None
        with suppress(OSError):
            return os.stat(folder).st_ctime_ns  # A copy can keep the time of modification, but not this one.
        return None

    @_again_after_renewal
    def list(self, path: str) -> list[str]:
        """The names of the files and folders directly under `path`."""
        try:
            with self.translating(path):
                if "://" not in path:
                    return sorted(os.listdir(path))
                bucket, key = self._bucket(path, is_folder=True)
                found = bucket.list_with_delimiter(key or None)
                # Consoles and file system drivers mark a folder with an empty object of its own name.
                names = [*found.common_prefixes, *(name for name in found.objects if name != key)]
                return sorted(name.rstrip("/").rpartition("/")[2] for name in names)
        except Missing:
            return []

    def require_root(self) -> None:
        """Raises if the root is empty, so that an unmounted volume or a missing bucket is not taken for a cleanup."""
        if not self.list(self.root):
            raise Unreachable(f"Nothing is at {self.root} any more. Check the volume or the bucket.")

    @contextmanager
    def translating(self, what: str) -> Iterator[None]:
        """Turns any error from reading `what` into the matching `OmnifeedError`."""
        login = self.login.value
        try:
            yield
        except (OmnifeedError, KeyboardInterrupt, SystemExit, GeneratorExit, MemoryError):
            raise
        except BaseException as error:  # A Rust panic in Lance is not an `Exception`.
            if is_bodyless_400(error):
                self.list(self.root)  # A listing fails for the same reason, and its reply says why.
            failure = translate(error, what, self.root)
            is_denied = isinstance(failure, Halt) and failure.reason is Reason.DENIED
            # The listing above may have renewed the login.
            if (is_denied and self.login.renew(login)) or (
                is_bodyless_400(error) and self.login.value != login
            ):
                failure = LoginRenewed(f"The login was replaced during a read of {what}. Try again.")
            raise failure from error

    def _bucket(self, path: str, *, is_folder: bool = False) -> tuple[LanceFileSession, str]:
        scheme, _, rest = path.partition("://")
        # A file session escapes special characters in keys twice. So it is opened at the last part of the path
        # that has any, and the key holds only the parts after that.
        parts = rest.split("/")
        cut = 1 + max((at for at, part in enumerate(parts) if not _PLAIN.fullmatch(part)), default=0)
        bucket, key = f"{scheme}://{'/'.join(parts[:cut])}", "/".join(parts[cut:])
        if bucket.startswith(f"{self.root}/"):  # The root is a URL, and the rest are names as stored.
            bucket = self.root + quote(bucket.removeprefix(self.root))
        sessions = self._folder_sessions if key or is_folder else self._file_sessions
        login, kept = self.login.value, sessions.get(bucket)
        if kept is None or kept[0] is not login:
            kept = login, self._open_session(bucket)
            sessions.put(bucket, kept)
        return kept[1], key

    def _open_session(self, bucket: str) -> LanceFileSession:
        try:
            return LanceFileSession(bucket, storage_options=self.options)
        except (OSError, ValueError) as error:
            if not is_about_options(error, self.root):
                raise
            raise UsageError(
                f"Cannot use {bucket}: {describe(error)}. Check source.uri and source.storage_options."
            ) from error


def _with_defaults(options: Mapping[str, str]) -> dict[str, str]:
    """Adds the retry defaults, and keeps environment variables from overriding the given endpoint or keys.

    Lance fills in each missing option from the environment separately, which can mix two sets of credentials.
    """
    given = {key.lower(): value for key, value in options.items()}
    defaults = dict(_RETRIES)
    endpoint = _option(given, _ENDPOINT)
    if endpoint and "AWS_ENDPOINT_URL_S3" in os.environ:
        defaults["aws_endpoint_url_s3"] = endpoint
    key_id = _option(given, _KEY_ID)
    other_keys = key_id and os.environ.get("AWS_ACCESS_KEY_ID", key_id) != key_id
    if other_keys and "AWS_SESSION_TOKEN" in os.environ and given.keys().isdisjoint(_TOKEN):
        defaults["aws_session_token"] = ""
    return defaults | given


def _option(given: Mapping[str, str], spellings: tuple[str, ...]) -> str | None:
    return next((given[key] for key in spellings if key in given), None)
