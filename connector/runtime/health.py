"""Whether the connector is ready, and if not, why. It tells the log and the metrics when that changes."""

import logging
from collections.abc import Mapping
from itertools import islice

from ...store import clock
from ...store.address import address_of, is_branch
from ...store.errors import Halt, NoSource, OmnifeedError, Reason, Unreachable
from ..secrets import scrub
from ..state.halted import Halted
from ..state.state import Hold
from ..telemetry.metrics import Metrics
from ..telemetry.sources import source_of
from ..turns.holds import halted_alone

log = logging.getLogger("omnifeed")

_REPEAT_LOG_SECONDS = 300.0
_NAMED_TABLES = 100  # On the control topic, where they must fit one record.


class Health:
    def __init__(self, metrics: Metrics) -> None:
        self._metrics = metrics
        #: What /readyz answers with status 503. None means ready.
        self.unready: str | None = "starting"
        #: Why an operator is needed, if one is.
        self.halt: Halted | None = None
        self._logged: tuple[str | None, float] | None = None

    @property
    def is_halted_whole(self) -> bool:
        return bool(self.halt and not self.halt.tables)

    def unreachable(self, what: str) -> None:
        self.unready = f"{what} is unreachable"

    def halted(self, error: OmnifeedError) -> None:
        self.halt = halt = _halted(error)
        self.unready = f"halted: {halt.reason}"
        self._metrics.error("halt")
        self._metrics.halted(halt.reason, {}, {})

    def log_retry(self, level: int, error: OmnifeedError) -> None:
        """The same trouble is logged again only every few minutes."""
        now = clock.monotonic()
        if not self._logged or self._logged[0] != self.unready or now - self._logged[1] > _REPEAT_LOG_SECONDS:
            log.log(level, "%s (omnifeed keeps trying.)", error)
            self._logged = self.unready, now

    def working(self, held: Mapping[str, Hold], *, standby: bool) -> bool:
        """The connector works, apart from the tables that are `held`. Returns whether `halt` has changed."""
        if self._logged and not standby:
            log.info("Going on.")
        was, self.halt, self._logged = self.halt, None, None
        tables = {name: _halted(held[name].error) for name in sorted(held)}
        if first := next(iter(tables), None):
            message = f"{halted_alone(first)} {tables[first].message}"
            self.halt = Halted(
                tables[first].reason,
                message,
                {_shown(name): halt for name, halt in islice(tables.items(), _NAMED_TABLES)},
                _by_source(tables),
            )
        self.unready = self.halt and f"halted: {self.halt.reason}"
        if self.halt != was:
            alone = {_label(name): halt.reason for name, halt in tables.items() if not source_of(name)}
            self._metrics.halted(
                None, alone, {name: halt.reason for name, halt in _by_source(tables).items()}
            )
        return self.halt != was


def _halted(error: OmnifeedError) -> Halted:
    return Halted(_reason_of(error), scrub(str(error)), {})


def _by_source(halts: Mapping[str, Halted]) -> dict[str, Halted]:
    """Every source that has a halt is named, and the first few with their messages."""
    found: dict[str, Halted] = {}
    for name, halt in halts.items():
        if source := source_of(name):
            found.setdefault(
                source, halt if len(found) < _NAMED_TABLES else halt._replace(message="See the log.")
            )
    return found


def _reason_of(error: OmnifeedError) -> Reason:
    if isinstance(error, Halt):
        return error.reason
    return Reason.NO_SOURCE if isinstance(error, NoSource | Unreachable) else Reason.SETTINGS


def _shown(partition: str) -> str:
    return str(address_of(partition)) if is_branch(partition) else partition


def _label(partition: str) -> str:
    """Branches come and go without end, so they share one series."""
    return f"{address_of(partition).trunk}@*" if is_branch(partition) else partition
