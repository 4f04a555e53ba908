"""Calls a consumer's `read_back`, and keeps what it returns in the scratch folder.

The result is read to its end at once. A database's cursor often belongs to one thread, and would not outlive the
consumer's next write.
"""

import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import IO, Any

import pyarrow as pa

from ...feed.emit import ScanOptions
from ...store.batches import cut
from ...store.errors import UsageError, scratch_full

#: Takes a type's name. It returns anything that exports an Arrow stream, or None if it cannot say.
ReadBack = Callable[[str], Any]

_OR_NONE = "or None to get `truncate` and every row"


class BadKeys(UsageError):
    """The rows that a consumer showed cannot be told apart by the table's key."""

    def __init__(self, type: str, problem: str) -> None:
        super().__init__(
            f"What `read_back` returned for {type} {problem}. Return one row for each key, with the key "
            f"columns as batches have them, {_OR_NONE}."
        )


def shown_rows(read_back: ReadBack, type: str) -> Iterator[pa.Table] | None:
    """The consumer's rows in bounded batches, none of them empty."""
    shown = read_back(type)
    if shown is None:
        return None
    if not hasattr(shown, "__arrow_c_stream__"):
        raise _no_table(type, f"a {shown.__class__.__name__}, which exports no Arrow stream")
    try:
        reader = pa.RecordBatchReader.from_stream(shown)
    except pa.ArrowInvalid as error:
        raise _no_table(type, f"a {shown.__class__.__name__}, whose Arrow stream has no columns") from error
    if len(set(reader.schema.names)) < len(reader.schema):
        raise _no_table(type, "two columns of one name")
    return _read(_spooled(reader))


def _no_table(type: str, what: str) -> UsageError:
    return UsageError(
        f"`read_back` returned for {type} {what}. Return a table, such as a pyarrow Table or "
        f"RecordBatchReader, {_OR_NONE}."
    )


def _spooled(reader: pa.RecordBatchReader) -> IO[bytes]:
    with _writing():
        file = tempfile.TemporaryFile(prefix="omnifeed-")  # noqa: SIM115
        writer = pa.ipc.new_stream(file, reader.schema)
    for batch in reader:
        with _writing():
            for rows in cut(pa.table(batch), ScanOptions.max_bytes):
                writer.write_table(rows)
    with _writing():
        writer.close()
        file.seek(0)
    return file


def _read(file: IO[bytes]) -> Iterator[pa.Table]:
    with file:
        yield from (pa.table(batch) for batch in pa.ipc.open_stream(file) if batch.num_rows)


@contextmanager
def _writing() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise scratch_full(
            f"Cannot write what `read_back` returned to the scratch folder: {error}"
        ) from error
