"""Read-only access to the files of a source, on a disk or in object storage."""

from __future__ import annotations

import copy
import errno
import os
import re
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import quote, unquote, urlsplit

import lance
from lance.file import LanceFileSession

from .errors import Halt, OmnifeedError, Reason, Unreachable, UsageError, corrupt

# Lance would retry for minutes in silence. The connector retries too, and says so.
_RETRIES = {"client_max_retries": "3", "client_retry_timeout": "10"}
_CACHE_BYTES = 32 << 20

_MISSING = re.compile(r"\bNot ?found\b|No such file|was not found|404 Not Found", re.IGNORECASE)
_DENIED = re.compile(
    r"403 Forbidden|401 Unauthorized|AccessDenied|InvalidAccessKeyId|SignatureDoesNotMatch"
    r"|Permission denied|lacked the necessary privileges"
)
_PASSING = re.compile(
    r"Generic (S3|GCS|MicrosoftAzure|HTTP)|error sending request|timed out|Failed to get AWS credentials"
    r"|Input/output error|Stale file handle|Too many open files|attempts"
)
_NO_SCRATCH = re.compile(r"No space left|Disk quota exceeded|File too large|temporary directory")
_PLAIN = re.compile(r"[A-Za-z0-9_.=-]*")
_DAMAGED = re.compile(r"416 Range Not Satisfiable|InvalidRange")
_SOURCE_LINE = re.compile(r",? (location: )?/\S+\.rs:\d+:\d+")


class Missing(OmnifeedError):
    """A file is not there. Callers decide whether that is a gap or damage."""


def normalize(uri: str | os.PathLike[str]) -> str:
    """An absolute path or a URI with a lower-case scheme, without a trailing slash."""
    text = os.fspath(uri).strip()
    scheme, found, rest = text.partition("://")
    if not found:
        return os.path.abspath(os.path.expanduser(text))
    if scheme.lower() == "file":
        return os.path.abspath(unquote(urlsplit(text).path))
    return f"{scheme.lower()}://{rest.rstrip('/')}"


class Storage:
    """The files under `root`, and Lance's caches for them. Paths are normalized URIs."""

    def __init__(self, root: str, options: Mapping[str, str] | None = None) -> None:
        self.root = root
        self.remote = "://" in root
        self.options = _with_defaults(options or {}) if self.remote else None
        self.session = lance.Session(
            index_cache_size_bytes=_CACHE_BYTES, metadata_cache_size_bytes=_CACHE_BYTES
        )
        # Lance drops a connection pool with the last handle that uses it.
        self.last_handle: object = None
        self._buckets: dict[str, LanceFileSession] = {}

    def fresh(self) -> Storage:
        """The same files with empty caches and I/O counters of their own."""
        return Storage(self.root, self.options)

    def under(self, name: str) -> Storage:
        """A folder of this one, with the same caches and connections."""
        inner = copy.copy(self)
        inner.root = f"{self.root}/{name}"
        return inner

    def read(self, path: str) -> bytes | None:
        """The whole file, or None if the storage says that there is none."""
        try:
            with self.translating(path):
                if "://" not in path:
                    with open(path, "rb") as file:
                        return file.read()
                bucket, key = self._bucket(path)
                with tempfile.TemporaryDirectory(prefix="omnifeed-") as scratch:
                    target = Path(scratch, "file")
                    bucket.download_file(key, target)
                    return target.read_bytes()
        except Missing:
            return None

    def exists(self, path: str) -> bool:
        try:
            with self.translating(path):
                if "://" not in path:
                    return bool(os.stat(path))
                bucket, key = self._bucket(path)
                return bucket.contains(key)
        except Missing:
            return False

    def list(self, path: str) -> list[str]:
        """The names of the files and folders directly under `path`."""
        try:
            with self.translating(path):
                if "://" not in path:
                    return sorted(os.listdir(path))
                bucket, key = self._bucket(path)
                found = bucket.list_with_delimiter(key or None)
                names = [*found.common_prefixes, *found.objects]
                return sorted(name.rstrip("/").rpartition("/")[2] for name in names)
        except Missing:
            return []

    def require_root(self) -> None:
        """An unmounted volume or a missing bucket must not pass for a cleanup."""
        if not self.list(self.root):
            raise Unreachable(f"Nothing is at {self.root} any more. Check the volume or the bucket.")

    @contextmanager
    def translating(self, what: str) -> Iterator[None]:
        """Sorts the failures of reading `what` into missing, denied, passing and damaged."""
        try:
            yield
        except (OmnifeedError, KeyboardInterrupt, SystemExit, GeneratorExit, MemoryError):
            raise
        except BaseException as error:  # A panic in Lance is no Exception.
            raise _translate(error, what) from error

    def _bucket(self, path: str) -> tuple[LanceFileSession, str]:
        scheme, _, rest = path.partition("://")
        # A session escapes keys once more than the store does, so one is opened where only plain parts are left.
        parts = rest.split("/")
        cut = 1 + max((at for at, part in enumerate(parts) if not _PLAIN.fullmatch(part)), default=0)
        bucket, key = f"{scheme}://{'/'.join(parts[:cut])}", "/".join(parts[cut:])
        if bucket.startswith(f"{self.root}/"):  # The root is a URL, and the rest are names as stored.
            bucket = self.root + quote(bucket.removeprefix(self.root))
        if bucket not in self._buckets:
            try:
                self._buckets[bucket] = LanceFileSession(bucket, storage_options=self.options)
            except (OSError, ValueError) as error:
                if _PASSING.search(str(error)) and "parse" not in str(error):
                    raise
                raise UsageError(
                    f"Cannot use {bucket}: {_SOURCE_LINE.sub('', str(error))}. "
                    "Check source.uri and source.storage_options."
                ) from error
        return self._buckets[bucket], key


def _with_defaults(options: Mapping[str, str]) -> dict[str, str]:
    defaults = {key: value for key, value in _RETRIES.items() if key.upper() not in os.environ}
    return defaults | {key.lower(): value for key, value in options.items()}


def _translate(error: BaseException, what: str) -> OmnifeedError:
    text = _SOURCE_LINE.sub("", str(error)).strip().rstrip(".")[:600]
    number = getattr(error, "errno", None)
    if number in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS) or _NO_SCRATCH.search(text):
        return Halt(Reason.SCRATCH, f"Cannot write to the scratch folder: {text}. Give TMPDIR room.")
    if number == errno.EACCES or _DENIED.search(text):
        return Halt(
            Reason.DENIED,
            f"The storage refused to let omnifeed read {what}: {text}. "
            "Check the credentials, and grant them reading and listing.",
        )
    if number in (errno.ENOENT, errno.ENOTDIR) or _MISSING.search(text):
        return Missing(f"A file of {what} is missing: {text}")
    if "cannot be read by this version of Lance" in text:
        return Halt(
            Reason.UNKNOWN_FORMAT, f"A newer Lance wrote {what}: {text}. Upgrade omnifeed and pylance."
        )
    if not _DAMAGED.search(text) and (number or _PASSING.search(text)):
        return Unreachable(f"Cannot read {what}: {text}. Check the storage, then try again.")
    return corrupt(f"Cannot decode {what}: {text}")
