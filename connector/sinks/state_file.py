"""Keeps a position in a file, as the Kafka sink keeps its checkpoint in a topic."""

import codecs
import fcntl
import hashlib
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from ...store.errors import Halt, Reason, UsageError
from .position import Position, decode_position, encode_amendment, encode_position

# From this many tables on, writing the whole position for each batch would cost more than reading the batch.
_MANY_PARTITIONS = 16
_ROOM_PER_PARTITION = 1000  # In bytes, about one amendment.


class StateFile:
    """A write may replace the file, so the lock is on a second one beside it. The system frees it if the process dies.

    With many tables, a write appends only what changed. The file is replaced after about as many amendments as there
    are tables, so the cost of a write does not depend on the number of tables.

    A consumer may have applied batches that it never acknowledged. One that stops with none of those leaves the
    file's digest in the lock file, and `is_exact` tells the next process so. Without that note, nothing is assumed.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        """Takes the lock and reads the file. A file that is refused is left as it is."""
        if "://" in os.fspath(path):
            raise UsageError("A state file must be on a disk. Give a path in place of the URI.")
        self._path = Path(os.path.realpath(os.path.expanduser(path)))
        self.origin = f"The state file {self._path}"
        self._mutex = threading.RLock()
        self._lock: IO[bytes] | None = None
        # What was appended to `_text`, and how much more may be. A file that another process wrote is never appended to.
        self._amendments: list[str] = []
        self._size = self._room = 0
        try:
            if self._path.is_dir():
                raise UsageError(f"{self._path} is a folder. Name a file to keep the state in.")
            self._lock = self._take_lock()
            self._text = self._read()
            self.position = None if self._text is None else decode_position(self._text, self.origin)
            self.is_exact = self.position is None or Path(self._lock.name).read_bytes() == self._digest()
        except BaseException as error:
            self.close()
            if isinstance(error, OSError):
                raise UsageError(
                    f"{self.origin} cannot be opened: {error.strerror}. Choose a path in a folder that exists "
                    "and can be written."
                ) from error
            raise

    def store(self, position: Position) -> None:
        """Returns once the position is on the disk. A crash before that leaves the last one whole."""
        with self._writing(), self._locked():
            if not self._amend(position):
                self._replace(position)
            self.position = position

    def note_exact(self) -> None:
        """Says that the consumer holds nothing beyond the position. It does no harm if this note is lost."""
        with self._mutex, suppress(OSError):
            if self._lock:
                self._lock.truncate(0)
                os.write(self._lock.fileno(), self._digest())

    def withdraw_note(self) -> None:
        """For before the consumer gets a batch. Returns once the disk has no note that the position is exact."""
        with self._writing():
            if self._lock and os.fstat(self._lock.fileno()).st_size:
                self._lock.truncate(0)
                os.fsync(self._lock.fileno())

    def _digest(self) -> bytes:
        return hashlib.sha256(self._whole_text().encode()).hexdigest().encode()

    def _whole_text(self) -> str:
        return "".join([self._text or "", *self._amendments])

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            with self._mutex:
                yield
        except OSError as error:
            raise Halt(
                Reason.CHECKPOINT,
                f"{self.origin} cannot be written: {error.strerror}. Check the disk and start again; "
                "the changes since the last position that was stored will be repeated.",
            ) from error

    def close(self) -> None:
        with self._mutex:
            if self._lock:
                self._lock.close()
            self._lock = None

    @contextmanager
    def _locked(self) -> Iterator[None]:
        """A batch can be acknowledged after `close`, as when another thread closes while it is being applied."""
        if self._lock:
            yield
            return
        with self._take_lock():
            if (self._read() or "") != self._whole_text():
                raise UsageError(
                    f"{self.origin} has been changed since this subscription was closed. "
                    "Acknowledge batches inside the `with` block."
                )
            yield

    def _take_lock(self) -> IO[bytes]:
        lock = open(f"{self._path}.lock", "ab")  # noqa: SIM115
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            lock.close()
            raise UsageError(
                f"{self.origin} is in use by another subscriber. Stop that one, or give each its own file. "
                "If it is in this process, as in a notebook, call its `close()`."
            ) from None
        return lock

    def _read(self) -> str | None:
        try:
            data = self._path.read_bytes()
        except FileNotFoundError:
            return None
        is_utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        return data.decode("utf-16" if is_utf16 else "utf-8-sig", errors="replace")

    def _amend(self, position: Position) -> bool:
        """Appends what changed. False if the file is to be replaced instead."""
        if self.position is None or len(position.checkpoint.offsets) < _MANY_PARTITIONS:
            return False
        if position == self.position:
            return True
        text = encode_amendment(self.position, position) + "\n"
        if len(text) > self._room or not self._is_as_written():
            return False
        with open(self._path, "ab") as file:
            file.write(text.encode())
            file.flush()
            os.fsync(file.fileno())
        self._amendments.append(text)
        self._size += len(text)
        self._room -= len(text)
        return True

    def _is_as_written(self) -> bool:
        """False if the file was deleted, or if a write that failed left a part behind."""
        return self._path.exists() and self._path.stat().st_size == self._size

    def _replace(self, position: Position) -> None:
        text = encode_position(position) + "\n"
        if text == self._text and not self._amendments:
            return
        with open(f"{self._path}.new", "wb") as new:
            new.write(text.encode())
            new.flush()
            os.fsync(new.fileno())
        os.replace(new.name, self._path)
        self._text, self._amendments = text, []
        self._size = len(text)
        self._room = len(text) + _ROOM_PER_PARTITION * len(position.checkpoint.offsets)
        folder = os.open(self._path.parent, os.O_RDONLY)
        try:
            os.fsync(folder)  # Without this, a power cut could undo the rename.
        finally:
            os.close(folder)
