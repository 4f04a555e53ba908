"""Compares versions that have at most one candidate each, as after a one-row commit. That needs no sort and no join."""

import numpy as np

from ..emit import Op
from .images import Images
from .version_scan import VersionScan


def single_change(old: VersionScan | None, new: VersionScan | None) -> Images | None:
    """The one row that may have changed, or None if the candidates need the general path."""
    sides = [side for side in (old, new) if side]
    if not sides or not all(side.is_single for side in sides):
        return None
    (old_key, before), (new_key, after) = (side.single_row() if side else (None, None) for side in (old, new))
    if old_key is not None and new_key is not None and not old_key.equals(new_key):
        return None
    op = Op.INSERT if before is None else Op.DELETE if after is None else Op.UPDATE
    order = old_key if new_key is None else new_key
    return Images(order, np.array([op.value], np.int8), before, after, np.array([op is Op.UPDATE]))
