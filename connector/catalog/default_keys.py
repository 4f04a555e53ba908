"""The key of a plain table for which the settings name none, and which has none of its own.

It is chosen once, from the table's head. From then on the checkpoint has it, as the stream's key.
"""

import logging

import pyarrow as pa
import pyarrow.compute as pc

from ...feed.emit import ScanOptions
from ...feed.sort.keys import MAX_KEY_BYTES, encode_keys
from ...feed.sort.merge import ORDER
from ...feed.sort.sorter import sort_batches
from ...store.lance.table import LanceTable
from ...store.model import Cost, NoKey, Source, Table
from ..state.checkpoint import Checkpoint, Stream
from .patterns import matches
from .rules import PROPERTIES, Rules

log = logging.getLogger("omnifeed")


def keep_keys(source: Source, checkpoint: Checkpoint) -> None:
    """Has the source's tables fall back on the keys that their topics have."""
    if source.default_keys is not None:
        streams = checkpoint.trunk_streams.values()
        source.default_keys.kept.update({s.partition: s.key for s in streams if _has_settled_key(s)})


def _has_settled_key(stream: Stream) -> bool:
    """A table that was never opened has no key yet, and one that returns after a drop is a new table."""
    was_published = stream.topic is not None and not stream.selected
    return not stream.dropped and (stream.columns is not None or was_published)


def choose_key(rules: Rules, table: Table, *, required: bool) -> tuple[str, ...] | NoKey:
    """`table` is keyed by its `id`, if it has one that can be a key. `NoKey` refuses the table."""
    assert isinstance(table, LanceTable)
    name = table.type.name
    objection = objection_to_key(rules, table)
    if objection is None:
        log.info(
            "The key of %s is `%s`, which is unique. source.key can name another.", name, table.key[0].name
        )
        return (table.key[0].name,)
    if required:
        return NoKey(objection if table.key else None)
    log.warning(
        "%s is published without a key, since %s. An update is then a delete and an insert of the whole row, "
        "and the topic is never compacted. If some columns identify a row, name them in source.key.",
        name,
        objection,
    )
    return ()


def objection_to_key(rules: Rules, table: LanceTable) -> str | None:
    if not table.key:
        return "it has no column `id` that can be one"
    column = table.key[0].name
    # An id can be an address or an account number. So one that an allow-list leaves out is a key only if it is named.
    if is_hidden(rules, table.type.name, column):
        return f"the rules hide `{column}`, and records carry their key in clear"
    counts = KeyCounts(table)
    if counts.unusable:
        return f"`{column}` is null or too long in {counts.unusable:,} of its rows"
    if counts.repeats:
        return f"`{column}` is repeated in {counts.repeats:,} of its rows"
    return None


def is_hidden(rules: Rules, table: str, column: str) -> bool:
    """Whether a rule would hide the column if it were no key. Letter case is ignored, which can only hide more."""
    allowed: list[bool] = []
    for rule in rules.all.values():
        pattern = rule.property_pattern([table], True)
        if not pattern:
            continue
        names_it = matches(pattern, [column], True)
        if rule.hides and names_it:
            return True
        if rule.setting == PROPERTIES:
            allowed.append(names_it)
    return bool(allowed) and not any(allowed)


class KeyCounts:
    """Counts the rows whose key is `unusable`, and those that repeat the key of another. Its memory is bounded."""

    def __init__(self, table: LanceTable) -> None:
        self.unusable = 0
        batches = (self._usable(rows) for _, rows in table.scan(table.fragments, table.key, Cost()))
        distinct = sort_batches(filter(len, batches), ScanOptions.sort_bytes, on_repeat=lambda _: None)
        count = sum(rows.num_rows for rows in distinct)
        self.repeats = table.rows - self.unusable - count

    def _usable(self, rows: pa.Table) -> pa.Table:
        keys = encode_keys(rows.columns)
        keys = keys.filter(pc.less_equal(pc.binary_length(keys), MAX_KEY_BYTES))
        self.unusable += rows.num_rows - len(keys)
        return pa.table([keys], [ORDER])
