"""Finds the data topics that were deleted. Where each of many sources has its own, only that source has to halt."""

from ....store.address import address_of
from ....store.errors import Halt
from ...state.checkpoint import Checkpoint
from .topics import Topics


class LostTopics:
    def __init__(self, topics: Topics) -> None:
        self._topics = topics
        #: Why each source that has lost a topic must halt.
        self.halts: dict[str, Halt] = {}

    def look(self, checkpoint: Checkpoint) -> None:
        """Raises `Halt` for a deleted topic that the other sources cannot go on without."""
        expected = checkpoint.data_topics
        found = self._topics.describe([topic.name for topic in expected])()
        if not self._is_each_sources_own(checkpoint):
            self._topics.require_same(expected, found)
            return
        for stream in checkpoint.trunk_streams.values():
            source = address_of(stream.partition).source
            if source and source not in self.halts and stream.selected and stream.topic:
                try:
                    self._topics.require_same([stream.topic], found)
                except Halt as halt:
                    self.halts[source] = halt

    def finds_more(self, checkpoint: Checkpoint | None) -> bool:
        """Whether another source has lost a topic since the last look."""
        if checkpoint is None or not self._is_each_sources_own(checkpoint):
            return False
        known = len(self.halts)
        self.look(checkpoint)
        return len(self.halts) > known

    def _is_each_sources_own(self, checkpoint: Checkpoint) -> bool:
        return checkpoint.has_topics_by_source and self._topics.clients.settings.holds_tables
