"""Sets aside the partitions that an operator has paused, between two turns, while the others go on."""

from ..state.pauses import Pauses
from ..state.updates.offsets import RolledBack
from ..state.updates.turns import PausesHeard, Released
from .context import Context


def obey(context: Context, pauses: Pauses) -> list[str]:
    """Returns the partitions that had work or had halted. Once it returns, nothing more of them is published.

    Each is left as after a restart, so it goes on from its offset, even in the middle of a commit or a snapshot.
    """
    sequencer = context.sequencer
    stopped = [name for name in {**context.state.turns, **context.state.held} if pauses.covers(name)]
    sequencer.flush()
    for name in stopped:
        context.forget(name)
    for name in context.checkpoint.offsets:
        if pauses.covers(name) and context.checkpoint.generation(name):
            context.shards.close_generation(name)
    for name in stopped:
        context.apply(RolledBack(name, context.checkpoint))
        if name in context.state.held:
            context.apply(Released(name))
    context.apply(PausesHeard(pauses))
    return stopped
