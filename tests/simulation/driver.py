"""Plays a history to `omnifeed run --once`, over the model. The connector keeps its threads and the system's clock."""

from tests.simulation.features import BASE
from tests.simulation.history import History
from tests.simulation.kafka import Model, Process, connected
from tests.support.cli import Connector, invoked
from tests.support.topics import Published

_MOST_STARTS = 20


def publish(history: History, settings: dict, model: Model) -> Published:
    """Catches up with each act in turn. The model's hook decides what goes wrong meanwhile."""
    with connected(model):
        connector = Connector(history.folder, model.brokers, "crm", BASE | settings)
        for act in range(len(history)):
            with history.act(act):
                _catch_up(connector, model)
        return Published(connector)


def _catch_up(connector: Connector, model: Model) -> None:
    for _ in range(_MOST_STARTS):
        with model.running(Process()) as process:
            result = invoked("run", "--once", settings=connector._all(None))
        model.deliver_late()
        if process.alive:
            assert result.status == 0, result.messages
            return
    raise AssertionError("The connector never caught up.")
