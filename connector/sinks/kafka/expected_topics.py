"""The topics that a checkpoint names, at a cost that does not grow with its idle streams."""

from collections import Counter
from collections.abc import Iterable, Mapping

from ....store.address import is_branch
from ...state.checkpoint import Stream, Topic
from ...state.frozen import differences


class ExpectedTopics:
    def __init__(self) -> None:
        self._streams: Mapping[str, Stream] = {}
        # By name, and by whether the streams are selected. Streams can share a topic.
        self._by_name: dict[tuple[str, bool], Counter[Topic]] = {}

    def named(self, names: Iterable[str], streams: Mapping[str, Stream]) -> list[Topic]:
        changed, gone = differences(self._streams, streams)
        for id in (*changed, *gone):
            self._count(self._streams.get(id), -1)
            self._count(streams.get(id), 1)
        self._streams = streams
        return [topic for name in sorted(names) for topic in self._called(name)]

    def _called(self, name: str) -> Iterable[Topic]:
        """A stream that is not selected may remember a shared topic as it was before the others filled it again."""
        return self._by_name.get((name, True)) or self._by_name.get((name, False), ())

    def _count(self, stream: Stream | None, step: int) -> None:
        if stream and stream.topic and not is_branch(stream.partition):  # A log may be made again.
            counts = self._by_name.setdefault((stream.topic.name, stream.selected), Counter())
            counts[stream.topic] += step
            if not counts[stream.topic]:
                del counts[stream.topic]
