"""What changed: the differences between snapshots, in order, as bounded Arrow batches.

`changes` compares any two snapshots at a cost that follows the size of the change, `rows` reads
one, and `get` and `history` look at one entity. Nothing here knows of JSON, Kafka or clocks.
"""

from .emit import Continuation, Emit, Op
from .entity import get, history
from .snapshots import changes, rows

__all__ = ["Continuation", "Emit", "Op", "changes", "get", "history", "rows"]
