"""What is stored: sources, their commits, and each table as a commit pinned it.

`open_source` opens an OmniGraph graph (by its files or its server), a Lance table or a LanceDB
folder. Nothing here writes to a source, and nothing here knows of diffs or Kafka.
"""

from .errors import Gap, Halt, OmnifeedError, Unreachable, UsageError
from .model import Column, Commit, Kind, Pin, Snapshot, Source, Table, Type
from .open import open_source

__all__ = [
    "Column",
    "Commit",
    "Gap",
    "Halt",
    "Kind",
    "OmnifeedError",
    "Pin",
    "Snapshot",
    "Source",
    "Table",
    "Type",
    "Unreachable",
    "UsageError",
    "open_source",
]
