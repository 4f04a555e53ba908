"""What can come of trying several commits of a backlog as one run."""

from collections.abc import Sequence
from dataclasses import dataclass

from ....store.model import Commit
from ..advance import Update, edit_checkpoint, edit_turn
from ..state import State
from .transactions import CommitFinished


@dataclass(frozen=True)
class RunPublished(Update):
    """Of the commits that were `tried`, these first ones are finished. `serial` is that of the last id made up."""

    partition: str
    tried: int
    commits: Sequence[Commit]
    events: int
    serial: int

    def applied_to(self, state: State) -> State:
        name, checkpoint, turn = self.partition, state.checkpoint, state.turns[self.partition]
        published = turn.published + len(self.commits)
        state = edit_turn(state, name, pace=turn.pace.after_run(published, self.tried, len(self.commits)))
        if not self.commits:
            return state
        newest = max(checkpoint.newest, *(commit.created_at for commit in self.commits))
        state = edit_checkpoint(state, seq=checkpoint.seq + self.events, serial=self.serial, newest=newest)
        state = edit_turn(state, name, published=published - 1)
        return CommitFinished(name, self.commits[-1]).applied_to(state)


@dataclass(frozen=True)
class RunFailed(Update):
    """Nothing was published, and the commits that were `tried` go one by one."""

    partition: str
    tried: int

    def applied_to(self, state: State) -> State:
        turn = state.turns[self.partition]
        return edit_turn(state, self.partition, pace=turn.pace.after_error(turn.published, self.tried))
