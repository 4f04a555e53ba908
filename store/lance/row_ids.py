"""Reads the stable row ids that a version's manifest keeps for each fragment."""

import numpy as np
import pyarrow as pa

from ..errors import Halt, Reason
from .dataset import Version
from .handles import decode_row_ids
from .take import Addresses, fragment_ids


def row_ids(version: Version, addresses: Addresses, label: str) -> pa.Array:
    """The id of the row at each address. `label` names the table in an error."""
    ids = np.empty(len(addresses), np.uint64)
    owners = addresses >> np.uint64(32)
    for id in fragment_ids(addresses):
        inline = version.fragment(id).row_ids
        if not inline:
            raise Halt(
                Reason.UNKNOWN_FORMAT,
                f"{label} keeps its row ids outside the manifest. Name key columns in source.key.",
            )
        sequence = decode_row_ids(inline)
        here = owners == id
        ids[here] = sequence[addresses[here] & np.uint64(0xFFFFFFFF)]
    return pa.array(ids)
