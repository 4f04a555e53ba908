"""Numbers and encodes a run's events, and queues the records that its commits would have had one by one."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from ...store.errors import OmnifeedError
from ..formats.format import Share
from ..scan.runs import Run, StreamRun
from ..sinks.encoding import EncodedBatch
from ..state.checkpoint import OpenTransaction
from ..state.frozen import replace
from ..state.updates.runs import RunFailed, RunPublished
from ..state.updates.transactions import TransactionBegan, TransactionEnded
from .batches import prepare
from .sequencer import Sequencer


@dataclass
class _Transaction:
    open: OpenTransaction
    batches: list[EncodedBatch] = field(default_factory=list)


@dataclass(frozen=True)
class _Part:
    """One stream's events in one commit. The three counts are those of the first."""

    transaction: _Transaction
    rows: int
    seq: int
    total_order: int
    collection_order: int


def publish_run(
    sequencer: Sequencer, partition: str, run: Run, beginnings: Sequence[TransactionBegan], tried: int
) -> None:
    """Queues all of the run or nothing. `beginnings` has one for each of its commits."""
    before = sequencer.state
    transactions, serial = _transactions(beginnings, sequencer.checkpoint.serial)
    try:
        is_encoded = _encode(sequencer, run, beginnings, transactions)
    except OmnifeedError:
        is_encoded = False
    if not is_encoded:
        sequencer.undo(before)
        sequencer.apply(RunFailed(partition, tried))
        return
    for each in transactions:
        sequencer.publish_commit(partition, each.open, each.batches)
    events = sum(len(stream.changes.emit) for stream in run.streams)
    sequencer.apply(RunPublished(partition, tried, run.commits, events, serial))


def _transactions(beginnings: Sequence[TransactionBegan], serial: int) -> tuple[list[_Transaction], int]:
    transactions = []
    for began in beginnings:
        serial += began.made_up
        transactions.append(_Transaction(OpenTransaction(began.whole_id(serial), began.commit)))
    return transactions, serial


def _encode(
    sequencer: Sequencer, run: Run, beginnings: Sequence[TransactionBegan], transactions: list[_Transaction]
) -> bool:
    """Gives each transaction its batches. False if a row needs more than encoding."""
    if not run.streams:
        return True
    parts = _numbered(sequencer, run, transactions)
    batches: dict[str, list[EncodedBatch]] = {}
    sequencer.apply(beginnings[0])  # A stream's source is described only inside a transaction.
    # A Schema Registry numbers schemas as it meets them, so the streams go in the order of their first events.
    for stream in sorted(run.streams, key=lambda stream: parts[stream.id][0].seq):
        encoded = _encode_stream(sequencer, stream, parts[stream.id])
        if encoded is None:
            return False
        batches[stream.id] = encoded
    sequencer.apply(TransactionEnded(beginnings[0].partition))
    for stream in run.streams:
        for part, batch in zip(parts[stream.id], batches[stream.id], strict=True):
            part.transaction.batches.append(batch)
    return True


def _numbered(sequencer: Sequencer, run: Run, transactions: list[_Transaction]) -> dict[str, list[_Part]]:
    """Each stream's parts. It also counts them in their transactions."""
    in_commit: list[list[tuple[str, int]]] = [[] for _ in transactions]
    for stream in run.streams:
        for at, rows in zip(stream.places, stream.changes.counts, strict=True):
            if rows:
                in_commit[at].append((stream.id, rows))
    collections = {stream.id: sequencer.streams[stream.id].collection for stream in run.streams}
    parts: dict[str, list[_Part]] = {stream.id: [] for stream in run.streams}
    seq = sequencer.checkpoint.seq
    for transaction, streams in zip(transactions, in_commit, strict=True):
        counts, first_seq = transaction.open.counts, seq
        for id, rows in streams:
            earlier = counts.get(collections[id], 0)
            parts[id].append(_Part(transaction, rows, seq + 1, seq - first_seq + 1, earlier + 1))
            counts[collections[id]] = earlier + rows
            seq += rows
    return parts


def _encode_stream(
    sequencer: Sequencer, stream: StreamRun, parts: Sequence[_Part]
) -> list[EncodedBatch] | None:
    emit, first_commit = stream.changes.emit, parts[0].transaction.open.commit
    assert sequencer.encoder and first_commit
    prepare(sequencer, stream.id, emit)
    source, shares, start = sequencer.source_info(stream.id, first_commit), list[Share](), 0
    for part in parts:
        info = replace(
            source,
            commit=part.transaction.open.commit,
            transaction=part.transaction.open.id,
            seq=part.seq,
            total_order=part.total_order,
            collection_order=part.collection_order,
        )
        shares.append(Share(info, start, start + part.rows))
        start += part.rows
    return sequencer.encoder.batches_of_run(emit, shares)
