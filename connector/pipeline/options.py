"""What differs between the callers of a pipeline."""

from dataclasses import dataclass

from ..catalog.evolution import Consumer


@dataclass(frozen=True)
class Options:
    consumer: Consumer = Consumer.LOG
    #: Without it, partitions go one after the other, which gives the same output each time.
    take_turns: bool = False
    #: Whether a partition that halts is set aside while the others go on.
    hold_partitions: bool = False
    #: Whether a poll goes on without those of many sources that are slow to answer. A later poll must then follow.
    leave_slow_behind: bool = False
    #: For a command about some of a source's partitions. None means all.
    only_partitions: frozenset[str] | None = None
    #: For a command about one type, by its id. The other tables are left unopened.
    only_type: str | None = None
    #: For a command about one row of that type, by its encoded key.
    only_key: bytes | None = None
    views_only: bool = False
    #: Whether each partition stops after one commit, so that the cost does not grow with the backlog.
    one_commit_each: bool = False
    #: Whether the consumer may hold changes from after the checkpoint, which an earlier process gave it.
    consumer_may_be_ahead: bool = False
