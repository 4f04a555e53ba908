"""Takes an operator's request from the control topic."""

from ..incremental import starting
from ..state.advance import Update
from ..state.checkpoint import Incremental, Phase, ResyncReason, Stream
from ..state.phases import Trigger
from ..state.state import Request, Stage, Turn
from ..state.updates.incremental import IncrementalBegan
from ..state.updates.streams import Triggered
from ..state.updates.turns import RequestTaken, WorkFound
from .context import Context


def take(context: Context, request: Request) -> None:
    for id in request.streams:
        stream = context.streams.get(id)
        if stream is None or not stream.selected or (request.id, id) in context.state.met_by_gap:
            continue
        context.apply(_work_for(context, request, id, stream))
        if stream.partition not in context.state.turns:
            context.apply(WorkFound(Turn(stream.partition, Stage.BACKLOG, ())))
    context.apply(RequestTaken(request.id))
    context.sequencer.write(always=True)


def _work_for(context: Context, request: Request, id: str, stream: Stream) -> Update:
    if request.trigger is Trigger.REPAIR_ASKED:
        return Triggered(id, request.trigger, ResyncReason.REPAIR)
    is_live = stream.phase is Phase.LIVE
    if is_live and request.where and starting.is_possible(context.source, stream):
        return IncrementalBegan(id, Incremental(ResyncReason.RESNAPSHOT, is_whole=False, where=request.where))
    if is_live and starting.is_chosen(context.sequencer, context.source, stream):
        return starting.resnapshot(id)
    return Triggered(id, Trigger.RESNAPSHOT_ASKED, ResyncReason.RESNAPSHOT)
