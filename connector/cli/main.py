"""The entry point: finds the subcommand, and turns errors into a message and an exit status."""

from __future__ import annotations

import ctypes
import gc
import io
import logging
import os
import sys
import threading
from collections.abc import Sequence
from contextlib import suppress
from importlib import import_module

import click

from ..telemetry.logs import logging_to_stderr
from ..version import VERSION

log = logging.getLogger("omnifeed")

_M_ARENA_MAX = -8
_COMMANDS = {
    "demo": "Play a bundled graph through the connector, and show what it publishes.",
    "init": "Look at a source, and print a settings file that fits it.",
    "run": "Follow a source and publish its changes to Kafka.",
    "changes": "Print a source's changes on standard output, without Kafka.",
    "log": "List commits, newest first, with counts per type.",
    "diff": "Print the net changes between two commits or branches.",
    "get": "Print one entity, its history or one of its blobs.",
    "export": "Print every entity, as lines that `omnigraph load` takes.",
    "branches": "List branches and their heads.",
    "check": "Test the settings, source, brokers, permissions and next commit.",
    "status": "Show the checkpoint, the lag, the owner and why it stopped.",
    "verify": "Compare the topics with the source, and repair them.",
    "resnapshot": "Publish current rows again, and delete what is gone.",
    "pause": "Stop publishing the connector, a source or a table.",
    "resume": "Go on from where a pause stopped.",
    "reset": "Move the checkpoint, to skip or repeat changes.",
    "explain": "Show how a view is kept up to date.",
    "ddl": "Print the statements that declare the topics as tables.",
}


class _Commands(click.Group):
    """Imports a subcommand only when it is used, so that help is quick."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _COMMANDS:
            return None
        module = import_module(f".{cmd_name}", __package__)
        if not gc.isenabled():
            gc.freeze()
            gc.enable()
        return module.command

    def invoke(self, ctx: click.Context) -> object:
        try:
            return super().invoke(ctx)
        except BrokenPipeError:  # click would exit with 1, which is `verify`'s status.
            return _exit_on_broken_pipe()

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl(list(_COMMANDS.items()))


@click.group(
    cls=_Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110}
)
@click.version_option(VERSION, prog_name="omnifeed")
def _omnifeed() -> None:
    """Change data capture from OmniGraph graphs and Lance tables to Kafka, exactly once."""


def invoke(arguments: Sequence[str]) -> int:
    """Runs a command line, and returns its exit status."""
    with logging_to_stderr(verbose=bool({"-v", "--verbose"} & set(arguments))):
        try:
            status = _omnifeed.main(list(arguments), "omnifeed", standalone_mode=False)
            sys.stdout.flush()
            return status or 0
        except click.ClickException as error:
            error.show()
            return 2
        except (click.Abort, KeyboardInterrupt):
            return 130
        except BrokenPipeError:
            return _exit_on_broken_pipe()
        except Exception as error:
            return _report(error)


def _exit_on_broken_pipe() -> int:
    """The reader of standard output has closed it, as `head` does. That is not a failure."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    return 0


def _report(error: Exception) -> int:
    from ...store.errors import Halt, OmnifeedError, Unreachable

    if isinstance(error, OmnifeedError):
        log.error("%s", error)
        return 3 if isinstance(error, Halt) else 4 if isinstance(error, Unreachable) else 2
    log.debug("Where it happened:", exc_info=error)
    if isinstance(error, OSError | MemoryError):
        log.error("Operating system error: %r. Check the disk and the memory, then try again.", error)
    else:
        log.error(
            "Internal error in omnifeed (%r). The checkpoint is intact. Please report it, with the output of a run with -v.",
            error,
        )
    return 3


def _share_one_heap() -> None:
    """Limits glibc to one heap. By default each of Lance's threads gets its own, which stays at its peak size."""
    if "MALLOC_ARENA_MAX" not in os.environ:
        with suppress(OSError, AttributeError, TypeError):  # Another C library.
            ctypes.CDLL(None).mallopt(_M_ARENA_MAX, 1)


def _buffer_output() -> None:
    """Under PYTHONUNBUFFERED, a write that a signal interrupts leaves out the rest of its bytes without an error."""
    if sys.stdout and isinstance(sys.stdout.buffer, io.RawIOBase):
        sys.stdout = os.fdopen(1, "w", encoding=sys.stdout.encoding, errors=sys.stdout.errors, closefd=False)


def main() -> None:
    # Enabled again once the command is imported. Imports make no garbage, so collecting only slows the start.
    gc.disable()
    # Silence Lance's log: its failures are raised as exceptions anyway, and its lines are not JSON.
    os.environ.setdefault("LANCE_LOG", "error,off")
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    _share_one_heap()
    _buffer_output()
    status = invoke(sys.argv[1:])
    if any(thread.name.startswith("reader") for thread in threading.enumerate()):
        sys.stderr.flush()
        os._exit(status)  # A reader thread that is still running would crash a normal exit.
    sys.exit(status)
