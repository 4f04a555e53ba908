"""Prints each event on a line of standard output: its value, or its whole record. Markers are left out."""

import fcntl
import logging
import os
import sys
from contextlib import suppress

import numpy as np
import orjson
import pyarrow as pa
import pyarrow.compute as pc

from ...feed.emit import Op
from ...feed.text import TEXT, concat
from ...store import clock
from ..formats.by_name import FORMATS
from ..formats.dead_letters import for_log
from ..formats.events import Events, Message
from ..settings.model import Settings
from ..state.checkpoint import Checkpoint
from ..telemetry.metrics import Metrics, Tally
from ..workers.pool import Workers
from .encoding import Encoder, EncodingSink
from .position import Position
from .sink import DeadLetter, EventBatch, Step, Truncate
from .state_file import StateFile

log = logging.getLogger("omnifeed")

_STORE_SECONDS = 0.25  # Syncing the state file after every commit would slow down a backlog.
_PIPE_BYTES = 1 << 20  # The most that Linux allows without privileges.


class StdoutSink(EncodingSink):
    def __init__(
        self,
        settings: Settings,
        metrics: Metrics,
        *,
        keys: bool = False,
        state: StateFile | None = None,
        workers: Workers | None = None,
    ) -> None:
        """With `keys`, each line has a record's topic, key and value, and tombstones are printed too.

        It resumes from `state`, and stores a checkpoint there only after the lines before it have been written out.
        """
        self.committed = self._stored = state.position.checkpoint if state and state.position else None
        self._state, self._store_at = state, 0.0
        if state is None:  # Lines in the pipe count as delivered, so with a state file it stays small.
            enlarge_pipe()
        self._keys, self._tombstones = keys, settings.kafka.tombstones
        self._left_out = 0
        if printed_as := FORMATS[settings.format].printed_as:
            log.info("The %s format is binary, so records are printed as %s.", settings.format, printed_as)
            settings = settings.model_copy(update={"format": printed_as})
        self.encoder, self._metrics = Encoder(settings, metrics, lambda _: None, workers=workers), metrics

    def load(self) -> Checkpoint | None:
        return self.committed

    def write(self, step: Step) -> None:
        tally = Tally(step.commits)
        for events in [
            e
            for record in step.records
            if isinstance(record, EventBatch)
            for e in self.encoder.events(record)
        ]:
            self._print(events)
            tally.add(events)
        for letter in (record for record in step.records if isinstance(record, DeadLetter)):
            message = self.encoder.message(letter)
            self._print_dead_letter(letter, message)
            tally.add(message)
        self.committed = step.checkpoint
        self._metrics.delivered(tally)
        for record in step.records:
            if isinstance(record, Truncate):
                log.warning(
                    "The rows of %s are printed again from the start, without deletes for those that are gone. "
                    "Drop what was printed of it before seq %d.",
                    *(step.checkpoint.streams[record.stream].name, step.checkpoint.seq + 1),
                )
        if self._state and clock.monotonic() >= self._store_at:
            self.flush()

    def flush(self) -> None:
        sys.stdout.flush()
        if self._state and self.committed and self.committed is not self._stored:
            with suppress(OSError):  # Only a file can be synced, and not a pipe or a terminal.
                os.fsync(sys.stdout.fileno())
            self._state.store(Position(self.committed))
            self._stored, self._store_at = self.committed, clock.monotonic() + _STORE_SECONDS

    def close(self) -> None:
        self.flush()
        self.report_left_out()

    def _print(self, events: Events) -> None:
        if self._keys:
            write_lines(_records(events, tombstones=self._tombstones))
        else:
            write_lines(events.values)
            self._left_out += events.values.null_count

    def _print_dead_letter(self, letter: DeadLetter, message: Message) -> None:
        """Without `keys` a line has no topic and would look like an event, so the dead letter is logged instead."""
        if self._keys:
            line = b'{"topic":%b,"key":%b,"value":%b}\n' % (
                orjson.dumps(message.topic),
                message.key,
                message.value,
            )
            sys.stdout.buffer.write(line)
        else:
            log.warning("Dead letter: %s", for_log(letter.row, letter.source))

    def report_left_out(self) -> None:
        """Logs how many deletes had no value to print, since the last report."""
        count, self._left_out = self._left_out, 0
        if count:
            log.warning(
                "Left out %s, which the upsert format gives as a key without a value. "
                "To see deletes, use `omnifeed changes --keys` or another --format.",
                f"{count} delete" if count == 1 else f"{count} deletes",
            )


def _records(events: Events, *, tombstones: bool) -> pa.Array:
    """The records that Kafka would get. A tombstone follows each delete that is not one itself."""
    count, values = len(events), events.values.view(TEXT)
    start = [f'{{"topic":{orjson.dumps(events.topic).decode()},"key":', events.keys.view(TEXT), ',"value":']
    lines = concat([*start, values.fill_null("null"), "}"], count)
    deletes = (events.ops == Op.DELETE.value) & values.is_valid().to_numpy(zero_copy_only=False)
    if events.keyless or not (tombstones and deletes.any()):
        return lines
    return pc.if_else(deletes, concat([lines, "\n", *start, "null}"], count), lines)


def enlarge_pipe() -> None:
    """With the usual 64 KiB, omnifeed and the pipe's reader spend a tenth of a bulk run waiting for each other."""
    with suppress(OSError, AttributeError):  # Standard output is not a pipe, or this is not Linux.
        fcntl.fcntl(sys.stdout, fcntl.F_SETPIPE_SZ, _PIPE_BYTES)


def write_lines(lines: pa.Array) -> None:
    """One line for each value that is not null, in a single write."""
    lines = (lines.drop_null() if lines.null_count else lines).view(TEXT)
    if len(lines) == 1:
        sys.stdout.buffer.write(lines[0].as_buffer().to_pybytes() + b"\n")
    elif len(lines):
        _, offsets, data = concat([lines, "\n"], len(lines)).buffers()
        sys.stdout.buffer.write(data[: np.frombuffer(offsets, np.int64)[len(lines)]])
