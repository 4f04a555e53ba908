"""Brings the rows of a pinned commit up to date."""

from collections.abc import Iterable, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ...feed.emit import Emit, Op

_MOST_BYTES = 16 << 20


class ChangedRows:
    """The keys that have changed since the pin and are yet to be published, with the rows that they have now.

    If those do not fit in memory, only the lowest keys are kept. The pin is then good up to the key `horizon`, so
    even under a flood of changes each pin yields some rows.
    """

    def __init__(self) -> None:
        self._keys = pa.array([], pa.binary())
        self._rows: Emit | None = None
        self.horizon: bytes | None = None

    def is_beyond_horizon(self, key: bytes) -> bool:
        return self.horizon is not None and key > self.horizon

    def add(self, changes: Iterable[Emit]) -> None:
        """Takes the net changes of some more commits, in key order."""
        for batch in changes:
            if self.is_beyond_horizon(batch.order[0].as_py()):
                return
            keys = batch.order.cast(pa.binary())
            self._keys = pc.unique(pa.concat_arrays([self._keys, keys]))
            self._rows = _merged(_without(self._rows, keys), _rows_at(batch, batch.has_after))
            self._fit()

    def applied_to(self, pinned: Emit) -> Emit | None:
        """What has become of the pin's next rows, up to the horizon. A key that is newer than the pin has had its insert."""
        if not len(self._keys):
            return self._up_to_horizon(pinned)
        changed = self._rows and _rows_at(self._rows, _is_in(self._rows.order, pinned.order))
        rows = _merged(_without(pinned, self._keys), changed)
        self._keep(pc.greater(self._keys, _scalar(pinned.continuation.key)))
        return self._up_to_horizon(rows)

    def _up_to_horizon(self, rows: Emit | None) -> Emit | None:
        if rows is None or self.horizon is None:
            return rows
        is_within = pc.less_equal(rows.order, _scalar(self.horizon))
        return _rows_at(rows, is_within.to_numpy(zero_copy_only=False))

    def _fit(self) -> None:
        if self.horizon is not None:
            self._keep(pc.less_equal(self._keys, _scalar(self.horizon)))
        while len(self._keys) > 1 and self._size() > _MOST_BYTES:
            self.horizon = horizon = self._keys.sort()[len(self._keys) // 2 - 1].as_py()
            self._keep(pc.less_equal(self._keys, _scalar(horizon)))

    def _size(self) -> int:
        images = self._rows.after if self._rows else None
        return self._keys.nbytes + (images.nbytes if images else 0)

    def _keep(self, wanted: pa.Array) -> None:
        if wanted.false_count:
            self._rows = _without(self._rows, self._keys.filter(pc.invert(wanted)))
            self._keys = self._keys.filter(wanted)


def _scalar(key: bytes) -> pa.Scalar:
    return pa.scalar(key, pa.binary())


def _is_in(order: pa.Array, keys: pa.Array) -> np.ndarray:
    return pc.is_in(order, value_set=keys.cast(order.type)).to_numpy(zero_copy_only=False)


def _without(rows: Emit | None, keys: pa.Array) -> Emit | None:
    return rows and _rows_at(rows, ~_is_in(rows.order, keys))


def _rows_at(emit: Emit, wanted: np.ndarray) -> Emit | None:
    """Those after images, as snapshot rows."""
    if emit.after is None or not wanted.any():
        return None
    if wanted.all():
        return _snapshot(emit, emit.order, emit.keys, emit.after)
    return _snapshot(emit, emit.order.filter(wanted), emit.keys.filter(wanted), emit.after.filter(wanted))


def _merged(one: Emit | None, other: Emit | None) -> Emit | None:
    """The two have no key in common."""
    if one is None or other is None:
        return one or other
    assert one.after is not None and other.after is not None
    order = pa.concat_arrays([one.order, other.order.cast(one.order.type)])
    rising = pc.sort_indices(order)

    def joined(tables: Sequence[pa.Table]) -> pa.Table:
        return pa.concat_tables(tables, promote_options="permissive").take(rising)

    return _snapshot(
        one, order.take(rising), joined([one.keys, other.keys]), joined([one.after, other.after])
    )


def _snapshot(like: Emit, order: pa.Array, keys: pa.Table, images: pa.Table) -> Emit:
    return Emit(like.type, np.full(len(order), Op.SNAPSHOT.value, np.int8), order, keys, None, images)
