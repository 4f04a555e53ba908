"""What `status` says of each of many sources, and of what is paused."""

from collections.abc import Collection, Iterator, Mapping
from typing import Any

from ...store.address import Address, address_of
from ...store.errors import Unreachable
from ...store.model import Source
from ...store.remedies import Advice, Command
from ..runtime.lag import measure_lag
from ..settings.model import Settings
from ..sinks.kafka.control import Owner
from ..state.checkpoint import Checkpoint
from ..state.pauses import EVERYTHING, Pauses
from ..telemetry.sources import SourceLag, source_states
from .branch_status import branches_with_lag


def source_rows(
    checkpoint: Checkpoint | None,
    owner: Owner | None,
    pauses: Pauses,
    listed: Collection[str] = (),
    lags: Mapping[str, SourceLag] | None = None,
) -> list[dict[str, Any]]:
    """The troubled ones first. `lags` is None if the source was not read."""
    halts = _halts(owner, pauses)
    rows = []
    for name, state in source_states(listed, checkpoint, pauses, halts, lags or {}).items():
        halt, lag = halts.get(name, {}), None if lags is None else lags.get(name, SourceLag())
        rows.append(
            {
                "source": name,
                "state": state.value,
                "commits_behind": lag and lag.commits,
                "seconds_behind": lag and round(lag.seconds),
                "reason": halt.get("reason"),
                "message": halt.get("message"),
            }
        )
    return rows


def _halts(owner: Owner | None, pauses: Pauses) -> dict[str, dict[str, str]]:
    """An owner that stopped before a pause has left its halts behind."""
    halts = owner.sources if owner else {}
    return {name: halt for name, halt in halts.items() if not pauses.covers(Address(name).name)}


def paused_rows(pauses: Pauses, lags: Mapping[str, SourceLag] | None = None) -> list[dict[str, Any]]:
    """`lags` are by partition."""
    rows = []
    for place in sorted(pauses.places):
        own, address = Pauses(frozenset({place})), address_of(place)
        behind = None if lags is None else sum(lag.commits for name, lag in lags.items() if own.covers(name))
        name = str(address) or EVERYTHING
        rows.append(
            {"name": name, "source": address.source, "table": address.table, "commits_behind": behind}
        )
    return rows


def require_nothing_waits(
    settings: Settings, source: Source, checkpoint: Checkpoint | None, pauses: Pauses
) -> None:
    """Ends a wait for commits that a pause holds back. Success would let a cleanup remove them."""
    if checkpoint is None or not pauses.places:
        return
    if name := min(_held_back(settings, source, checkpoint, pauses), default=None):
        subject = paused_subject(pauses, name)
        raise Unreachable(
            f"The connector will not catch up, since {subject} is paused.", resuming(pauses, name)
        )


def _held_back(settings: Settings, source: Source, checkpoint: Checkpoint, pauses: Pauses) -> Iterator[str]:
    paused = set(filter(pauses.covers, (*source.partitions(), *checkpoint.trunk_offsets)))
    yield from measure_lag(source, checkpoint, paused).partitions
    yield from filter(checkpoint.is_unfinished, paused)
    for branch in branches_with_lag(settings, source, checkpoint):
        name = Address(branch["source"], branch["table"], branch["branch"]).name
        if branch["commits_behind"] and pauses.covers(name):
            yield name


def paused_subject(pauses: Pauses, partition: str) -> str:
    return _name_of_pause(pauses, partition) or "all of it"


def resuming(pauses: Pauses, partition: str) -> Advice:
    name = _name_of_pause(pauses, partition)
    return Advice("Let it go on with ", Command("resume", (name,) if name else ()), ".")


def _name_of_pause(pauses: Pauses, partition: str) -> str:
    """The widest that covers the partition. Empty for the connector's."""
    return min(
        str(address_of(place)) for place in pauses.places if Pauses(frozenset({place})).covers(partition)
    )
