"""The one function that makes the next state, and the small edits that the `updates` are built from."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

from .checkpoint import Offset, OpenTransaction, Phase, Stream
from .frozen import replace
from .layered import Layered
from .state import State
from .stream_map import StreamMap


class Update(ABC):
    """Something that has happened, as a frozen value that is named for it."""

    @abstractmethod
    def applied_to(self, state: State) -> State: ...


def advance(state: State, *updates: Update) -> State:
    for update in updates:
        state = update.applied_to(state)
    return state


def edit_checkpoint(state: State, **changes: Any) -> State:
    return replace(state, checkpoint=replace(state.checkpoint, **changes))


def put_stream(state: State, id: str, stream: Stream | None) -> State:
    if id in state.unchanged and (stream is None or stream.phase is Phase.STALE):
        state = replace(state, unchanged=put(state.unchanged, id, None))
    streams = state.checkpoint.streams
    if streams.get(id) == stream:
        return state
    return edit_checkpoint(state, streams=StreamMap.indexed(streams).put(id, stream))


def edit_stream(state: State, id: str, **changes: Any) -> State:
    streams = StreamMap.indexed(state.checkpoint.streams)
    return edit_checkpoint(state, streams=streams.put(id, replace(streams[id], **changes)))


def put_offset(state: State, partition: str, offset: Offset | None) -> State:
    return edit_checkpoint(state, offsets=Layered.of(state.checkpoint.offsets).put(partition, offset))


def edit_offset(state: State, partition: str, **changes: Any) -> State:
    return put_offset(state, partition, replace(state.checkpoint.offsets[partition], **changes))


def open_transaction(state: State, partition: str) -> OpenTransaction:
    transaction = state.checkpoint.offsets[partition].transaction
    assert transaction, "Events are published only inside a transaction."
    return transaction


def edit_transaction(state: State, partition: str, **changes: Any) -> State:
    return edit_offset(state, partition, transaction=replace(open_transaction(state, partition), **changes))


def edit_turn(state: State, partition: str, **changes: Any) -> State:
    turn = state.turns.get(partition)
    if turn is None:
        return state
    return replace(state, turns={**state.turns, partition: replace(turn, **changes)})


def added(counts: Mapping[str, int], key: str, count: int) -> dict[str, int]:
    return {**counts, key: counts.get(key, 0) + count}


def put(mapping: Mapping[str, Any], key: str, value: object) -> dict[str, Any]:
    """None removes the key."""
    changed = {**mapping, key: value}
    if value is None:
        del changed[key]
    return changed
