"""Takes an operator's request from the control topic."""

from ..state.checkpoint import ResyncReason
from ..state.phases import Trigger
from ..state.state import Request, Stage, Turn
from ..state.updates.streams import Triggered
from ..state.updates.turns import RequestTaken, WorkFound
from .context import Context


def take(context: Context, request: Request) -> None:
    reason = ResyncReason.REPAIR if request.trigger is Trigger.REPAIR_ASKED else ResyncReason.RESNAPSHOT
    for id in request.streams:
        stream = context.streams.get(id)
        if stream is None or not stream.selected or (request.id, id) in context.state.met_by_gap:
            continue
        context.apply(Triggered(id, request.trigger, reason))
        if stream.partition not in context.state.turns:
            context.apply(WorkFound(Turn(stream.partition, Stage.BACKLOG, ())))
    context.apply(RequestTaken(request.id))
    context.sequencer.write(always=True)
