"""Compares versions that have at most one candidate each, as after a one-row commit. That needs no sort and no join."""

import numpy as np
import pyarrow as pa

from ..emit import Op
from .images import Images
from .version_scan import VersionScan


def single_change(old: VersionScan | None, new: VersionScan | None) -> Images | None:
    """The one row that may have changed, or None if the candidates need the general path."""
    sides = [side for side in (old, new) if side]
    if not all(side.is_single for side in sides):
        return None
    if old and new:
        (old_key, before), (new_key, after) = old.single_row(), new.single_row()
        return _change(Op.UPDATE, new_key, before, after) if old_key.equals(new_key) else None
    if new:
        key, after = new.single_row()
        return _change(Op.INSERT, key, None, after)
    if old:
        key, before = old.single_row()
        return _change(Op.DELETE, key, before, None)
    return None


def _change(op: Op, order: pa.Array, before: pa.Table | None, after: pa.Table | None) -> Images:
    return Images(order, np.array([op.value], np.int8), before, after, np.array([op is Op.UPDATE]))
