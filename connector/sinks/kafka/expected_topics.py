"""The topics that a checkpoint names, at a cost that does not grow with its idle streams."""

from collections import Counter
from collections.abc import Iterable, Mapping

from ....store.address import is_branch
from ...state.checkpoint import Stream, Topic
from ...state.frozen import differences


class ExpectedTopics:
    def __init__(self) -> None:
        self._streams: Mapping[str, Stream] = {}
        self._by_name: dict[str, Counter[Topic]] = {}  # Streams can share a topic.

    def named(self, names: Iterable[str], streams: Mapping[str, Stream]) -> list[Topic]:
        changed, gone = differences(self._streams, streams)
        for id in (*changed, *gone):
            self._count(self._streams.get(id), -1)
            self._count(streams.get(id), 1)
        self._streams = streams
        return [topic for name in sorted(names) for topic in self._by_name.get(name, ())]

    def _count(self, stream: Stream | None, step: int) -> None:
        if stream and stream.topic and not is_branch(stream.partition):  # A log may be made again.
            counts = self._by_name.setdefault(stream.topic.name, Counter())
            counts[stream.topic] += step
            if not counts[stream.topic]:
                del counts[stream.topic]
