"""`omnifeed pause` and `resume`: writes to the control topic, and waits until that holds."""

import logging
from collections.abc import Collection
from contextlib import closing

from ...store import clock
from ...store.errors import UsageError
from ..runtime.vitals import ANSWER_SECONDS, RunState, vitals
from ..sinks.kafka.control import Control, Owner
from ..sinks.kafka.producer import Transactions
from ..sinks.kafka.topics import Topics
from ..state.pauses import Pauses

log = logging.getLogger("omnifeed")

_LOOK_SECONDS = 0.05
_FIRST_PROBE_SECONDS = 2.0


def set_paused(topics: Topics, places: Collection[str], *, is_paused: bool) -> tuple[Pauses, bool]:
    """Returns all that is paused afterwards, and whether a running connector has confirmed it."""
    with closing(Control(topics)) as control:
        control.catch_up()
        _require_release_that_pauses(control)
        for place in places:
            control.set_paused(place, is_paused=is_paused)
        pauses = control.pauses
        is_confirmed = _wait_for_owner(control, pauses)
        if is_paused and not is_confirmed and _has_not_left(control.owner):
            # It may only be frozen, in the middle of a transaction. Fenced, it has to take over again, and so hears.
            Transactions(topics).discard()
        return pauses, is_confirmed


def _has_not_left(owner: Owner | None) -> bool:
    return owner is not None and owner.state != "stopped"


def _require_release_that_pauses(control: Control) -> None:
    owner = control.owner
    if owner is None or owner.pauses_as_of is not None or not _has_not_left(owner):
        return
    if vitals(control).state is not RunState.UNRESPONSIVE:
        raise UsageError(
            f"The connector (process {owner.pid} on {owner.host}) runs a release that cannot pause. "
            "Upgrade it or stop it, and try again."
        )


def _wait_for_owner(control: Control, pauses: Pauses) -> bool:
    """False if there is none, or it is dead or stuck. Whichever instance comes next reads the pauses first."""
    probe_at = clock.monotonic() + _FIRST_PROBE_SECONDS
    while _has_not_left(control.owner):
        if _has_confirmed(control.owner, pauses):
            return True
        if clock.monotonic() >= probe_at:
            if vitals(control).trouble:
                return _has_confirmed(control.owner, pauses)
            log.info("Waiting for the connector to finish the step that it is in.")
            probe_at = clock.monotonic() + 2 * ANSWER_SECONDS
        clock.sleep(_LOOK_SECONDS)
        control.listen()
    return False


def _has_confirmed(owner: Owner | None, pauses: Pauses) -> bool:
    return owner is not None and owner.pauses_as_of is not None and owner.pauses_as_of >= pauses.as_of


def read_pauses(topics: Topics) -> Pauses:
    with closing(Control(topics)) as control:
        control.catch_up()
        return control.pauses
