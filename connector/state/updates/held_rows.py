"""What can happen to a stream whose consumer shows the rows that it holds."""

from dataclasses import dataclass

from ..advance import Update, edit_stream, put_stream
from ..checkpoint import ALL_OPS
from ..frozen import replace
from ..phases import Trigger, transition
from ..state import State


@dataclass(frozen=True)
class ConsumerCorrected(Update):
    """It has got one more batch of corrections. A restart compares every row again, so no resume key is kept."""

    id: str
    has_more: bool

    def applied_to(self, state: State) -> State:
        if self.has_more:
            return edit_stream(state, self.id, resume_key=None)
        stream = state.checkpoint.streams[self.id]
        stream = transition(transition(stream, Trigger.KEYS_DELETED), Trigger.ROWS_PUBLISHED)
        return put_stream(state, self.id, replace(stream, partial=stream.ops != ALL_OPS))
