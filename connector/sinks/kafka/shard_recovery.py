"""Makes the shards' transactions whole, after Kafka may have ended them on only some of their partitions.

Shards share their topics, and a client cannot see whose transaction hangs. So each shard aborts what it has open, which
may take rows or progress out of a transaction that had been committed. The next transaction's abort can do the same,
and leaves nothing hanging. What happened is then read from the topics, since each shard has its own range of `seq`:

- A row that consumers can see was committed, and so was the first progress record that counts it.
- Every row that a committed progress record counts must be there. Aborted records stay in the log, and are sent again.

All of it follows from the topics, so it can be repeated after a crash at any point.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

import numpy as np
from confluent_kafka import Message

from ...formats.format import Format
from ...state.checkpoint import Topic
from ...state.codec import decode_shard_progress
from ...state.generations import Generation, Shard
from ..topic_store import SEQ_HEADER
from .hanging_transactions import ask_for_repair, require_settled, send_again, sent_at
from .topic_specs import SHARDS
from .topics import Topics, places_of

_CLOCK_SLACK_MS = 60_000


@dataclass(frozen=True)
class _Report:
    """A progress record, committed or not."""

    record: Message
    events: int


@dataclass
class _Account:
    """What one shard has reported, and which of those events consumers can see."""

    first_seq: int
    reports: list[_Report]
    committed: int  # How many events its last committed report counts.
    copies: dict[int, Message] = field(default_factory=dict)  # By `seq`.

    def __post_init__(self) -> None:
        self.seen = np.zeros(max(report.events for report in self.reports), bool)

    def mark(self, seqs: np.ndarray) -> None:
        places = seqs - self.first_seq
        self.seen[places[(places >= 0) & (places < len(self.seen))]] = True

    @property
    def lost_report(self) -> _Report | None:
        """The report of a transaction whose rows are committed, if it is not committed itself."""
        beyond = np.flatnonzero(self.seen[self.committed :])
        if not len(beyond):
            return None
        return next(report for report in self.reports if report.events > self.committed + beyond[-1])

    @property
    def is_broken(self) -> bool:
        return bool(self.lost_report or self.missing)

    @property
    def missing(self) -> list[int]:
        report = self.lost_report
        due = report.events if report else self.committed
        return (np.flatnonzero(~self.seen[:due]) + self.first_seq).tolist()


class ShardRecovery:
    """For one generation, whose producers are fenced and have nothing open."""

    def __init__(self, topics: Topics, format: Format, generation: Generation, topic: Topic) -> None:
        self._topics, self._format, self._generation, self._topic = topics, format, generation, topic

    def restore(self, shards: Mapping[str, Shard], committed: Mapping[str, int]) -> None:
        """`shards`, and how many events each has `committed`, are by transactional id."""
        accounts = {
            id: _Account(shards[id].seq, reports, committed.get(id, 0))
            for id, reports in self._reports().items()
            if id in shards
        }
        if not accounts:
            return
        # No transaction's rows were sent longer before its progress than a transaction can last.
        first_report = min(sent_at(account.reports[0].record) for account in accounts.values())
        since = first_report - self._topics.clients.transaction_ms - _CLOCK_SLACK_MS
        self._mark_seen(list(accounts.values()), since)
        if broken := {id: account for id, account in accounts.items() if account.is_broken}:
            self._mend(broken, since)

    def _mark_seen(self, accounts: Sequence[_Account], since: int) -> None:
        for batch in self._read_rows(since, committed=True):
            seqs = np.array([self._seq(record) for record in batch], np.int64)
            for account in accounts:
                account.mark(seqs)

    def _mend(self, broken: Mapping[str, _Account], since: int) -> None:
        # For the dead letters of those transactions, and for rows that have left the log.
        ask_for_repair(self._topics, [self._topic.name])
        self._find_copies(list(broken.values()), since)
        for id, account in broken.items():
            records = [account.copies[seq] for seq in sorted(account.copies)]
            if report := account.lost_report:
                records.append(report.record)
            send_again(self._topics, id, iter(records))
        require_settled(self._topics, places_of([self._topic]))

    def _reports(self) -> dict[str, list[_Report]]:
        name = self._topics.own(SHARDS)
        end = self._topics.offsets([(name, 0)])[name, 0]
        reports: dict[str, list[_Report]] = {}
        for batch in self._topics.read(name, {0: 0}, {0: end}, committed=False):
            for record in batch:
                value = record.value()
                if value and (progress := decode_shard_progress(value, self._generation.id)):
                    id = (record.key() or b"").decode(errors="replace")
                    reports.setdefault(id, []).append(_Report(record, progress.events.total()))
        return reports

    def _find_copies(self, accounts: Sequence[_Account], since: int) -> None:
        """An earlier generation may have given a number to another row and aborted it, so the newest record counts."""
        wanted = {seq: account.copies for account in accounts for seq in account.missing}
        for batch in self._read_rows(since, committed=False):
            for record in batch:
                seq = self._seq(record)
                copies = wanted.get(seq)
                if copies is not None and (seq not in copies or sent_at(record) >= sent_at(copies[seq])):
                    copies[seq] = record

    def _read_rows(self, since: int, *, committed: bool) -> Iterator[list[Message]]:
        found = self._topics.offsets_since(places_of([self._topic]), since)
        starts = {partition: offset for (_, partition), offset in found.items()}
        ends = {
            partition: end for partition, end in self._topics.ends(self._topic).items() if partition in starts
        }
        return self._topics.read(self._topic.name, starts, ends, committed=committed)

    def _seq(self, record: Message) -> int:
        """0 for a tombstone, and for a record that omnifeed did not write."""
        with suppress(ValueError, KeyError, TypeError):
            if header := dict(record.headers() or ()).get(SEQ_HEADER):
                return int(header)
            if value := record.value():
                return int(self._format.seq(self._format.serializer.parse(value, self._topic.name)) or 0)
        return 0
