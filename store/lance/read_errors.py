"""Explains a failed read of a version's rows: a cleanup, an unstable file format, or damage."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import lance

from ..errors import Gap, Halt, Reason, corrupt
from ..retry import retry_while_none
from ..storage_errors import Missing
from .dataset import Version

_STABLE_FILE_FORMATS = ("0.1", "2.0", "2.1", "2.2")
_CLEANUP_WAITS = (0.5, 1.5)


@contextmanager
def translating_errors(version: Version) -> Iterator[None]:
    """Reports a missing file as a `Gap` if its version was removed too, and otherwise as corruption."""
    storage = version.dataset.storage
    try:
        with storage.translating(version.label):
            yield
    except Missing as missing:
        storage.require_root()
        # A cleanup may remove the files first and the manifest last, so give it time to finish.
        gap = retry_while_none(partial(_gap_if_removed, version), _CLEANUP_WAITS)
        raise gap or corrupt(str(missing)) from missing
    except Halt as halt:
        # The encodings of an unstable format change between releases, and look like damage to the other one.
        if halt.reason is not Reason.CORRUPT or version.file_format in _STABLE_FILE_FORMATS:
            raise
        raise Halt(
            Reason.UNKNOWN_FORMAT,
            f"pylance {lance.__version__} cannot read {version.label}, which is in Lance's file format "
            f"{version.file_format}. omnifeed knows the stable formats up to {_STABLE_FILE_FORMATS[-1]}. Install the "
            "pylance that wrote the table, or write it in a stable format.",
        ) from halt


def _gap_if_removed(version: Version) -> Gap | None:
    stored = version.dataset.read(version.number)
    if stored is None or stored.fingerprint != version.fingerprint:
        return Gap(f"A cleanup removed {version.label} while it was being read.")
    return None
