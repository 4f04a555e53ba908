"""Sorts batches by their `ORDER` column in bounded memory, spilling to the scratch folder."""

from __future__ import annotations

import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from typing import IO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ...store.batches import contiguous, cut, release_memory
from ...store.errors import scratch_full
from .merge import ORDER, Indices, coalesce_batches, windows
from .order import argsort_keys

_FAN_IN = 128
_OUT_ROWS = 32_768
_RELEASE_BYTES = 8 << 20
_OPTIONAL_SPILL_BYTES = 4 << 30


@dataclass(frozen=True)
class Combine:
    """Makes one row of each run of equal keys, given the sorted rows and the index at which each run starts.

    A key's rows can meet in several steps, so `runs` may be given rows that it has made itself.
    """

    runs: Callable[[pa.Table, Indices], pa.Table]


#: A function is called with a row whose key is duplicated. It may raise; otherwise that key's last row is kept.
OnRepeat = Callable[[pa.Table], None] | Combine


def sort_batches(
    batches: Iterable[pa.Table], memory: int, on_repeat: OnRepeat | None = None
) -> Iterator[pa.Table]:
    """The rows in strictly rising order of key. Uses about three times `memory` at the peak."""
    with ExitStack() as files:
        # `levels[n]` holds the sorted runs that have been merged n times. Newer rows are always in a later run
        # or on a lower level, so a merge can keep the last row of a key.
        levels: list[list[IO[bytes]]] = [[]]
        held: list[pa.Table] = []
        size = 0
        for batch in _releasing_memory(batches):
            held.append(batch)
            size += batch.nbytes
            if size >= memory:
                run, held, size = _sort(held, on_repeat), [], 0
                levels[0].append(_spill([run], memory, files))
                del run
                _cascade(levels, memory, on_repeat, files)
        runs = [run for level in reversed(levels) for run in level]
        whole = [_sort(held, on_repeat)] if held else []
        if runs:
            whole = coalesce_batches(_merge(runs, whole, memory, on_repeat), _OUT_ROWS // 2, memory // 16)
        for rows in whole:
            for start in range(0, rows.num_rows, _OUT_ROWS):
                yield rows.slice(start, _OUT_ROWS)


def has_room(size: int) -> bool:
    """Whether the scratch folder has room for an optional spill of this size.

    The limit is cautious, because a volume's quota may not show in its free space.
    """
    try:
        return size <= min(_OPTIONAL_SPILL_BYTES, shutil.disk_usage(tempfile.gettempdir()).free // 8)
    except OSError:
        return False


def _releasing_memory(batches: Iterable[pa.Table]) -> Iterator[pa.Table]:
    """glibc gives each of Lance's threads a heap that keeps what it has freed, and a subscriber must not forbid that."""
    size = 0
    for batch in batches:
        size += batch.nbytes
        if size >= _RELEASE_BYTES:
            size = 0
            release_memory()
        yield batch


def _cascade(
    levels: list[list[IO[bytes]]], memory: int, on_repeat: OnRepeat | None, files: ExitStack
) -> None:
    """Merges each full level into one run on the next level, which bounds the number of open files."""
    for depth, level in enumerate(levels):
        if len(level) < _FAN_IN:
            return
        if depth + 1 == len(levels):
            levels.append([])
        levels[depth + 1].append(_spill(_merge(level, [], memory, on_repeat), memory, files))
        while level:
            level.pop().close()


def _sort(batches: list[pa.Table], on_repeat: OnRepeat | None) -> pa.Table:
    rows = batches[0] if len(batches) == 1 else pa.concat_tables(batches)
    batches.clear()
    if rows.num_rows < 2:
        return rows
    keys = contiguous(rows[ORDER])
    if pc.all(pc.less(keys[:-1], keys[1:])).as_py():
        return rows
    rows = rows.take(argsort_keys(keys))
    keys = rows[ORDER]
    again = pc.equal(keys[:-1], keys[1:]).to_numpy()
    if again.any():
        if isinstance(on_repeat, Combine):
            return on_repeat.runs(rows, np.flatnonzero(np.append(True, ~again)))
        if on_repeat:
            on_repeat(rows.slice(again.argmax(), 1))
        return rows.filter(np.append(~again, True))
    return rows


def _merge(
    runs: list[IO[bytes]], last: Sequence[pa.Table], memory: int, on_repeat: OnRepeat | None
) -> Iterator[pa.Table]:
    """Merges the spilled `runs` with `last`, which holds at most one run that is still in memory."""
    share = memory // (4 * (len(runs) + len(last)))
    for window in windows([*(_read(run, share) for run in runs), *(cut(rows, share) for rows in last)]):
        yield _sort([rows for rows in window if rows is not None], on_repeat)


def _spill(batches: Iterable[pa.Table], memory: int, files: ExitStack) -> IO[bytes]:
    """Writes a run to an unnamed temporary file, which disappears even if the process is killed."""
    try:
        file = tempfile.TemporaryFile(prefix="omnifeed-")  # noqa: SIM115
        files.callback(_discard, file)
        writer = None
        for rows in batches:
            writer = writer or pa.ipc.new_stream(file, rows.schema)
            # A merge holds a batch of every run at once.
            for piece in cut(rows, memory // (2 * _FAN_IN)):
                writer.write_table(piece)
        if writer:
            writer.close()
        file.seek(0)
    except OSError as error:
        raise scratch_full(f"Cannot write to the scratch folder while sorting: {error}") from error
    return file


def _discard(file: IO[bytes]) -> None:
    with suppress(OSError):  # Closing flushes, which fails again on a full disk.
        file.close()


def _read(run: IO[bytes], size: int) -> Iterator[pa.Table]:
    """Reads a spilled run in batches of about `size` bytes."""
    held: list[pa.RecordBatch] = []
    total = 0
    for batch in pa.ipc.open_stream(run):
        held.append(batch)
        total += (last := batch.get_total_buffer_size())
        if total + last > size:
            yield pa.Table.from_batches(held)
            held, total = [], 0
    if held:
        yield pa.Table.from_batches(held)
