"""In the folders where Kafka is only somewhere to publish to, the `kafka` fixture is the model of Kafka.

Mark a test `real_kafka` if Kafka is its subject, if another process must reach the brokers, or if it is the
end-to-end test of a feature. `pytest --real-kafka` runs them all on a broker.
"""

from pathlib import Path

import pytest

from tests.simulation.kafka import Model, connected

_ON_THE_MODEL = [Path(__file__).with_name(name) for name in ("catalog", "cli", "formats", "ops", "pipeline")]


def _needs_broker(request) -> bool:
    if request.config.getoption("real_kafka") or request.node.get_closest_marker("real_kafka"):
        return True
    return not any(request.path.is_relative_to(folder) for folder in _ON_THE_MODEL)


@pytest.fixture
def kafka(request):
    if _needs_broker(request):
        yield request.getfixturevalue("kafka")  # The fixture that this one overrides.
    else:
        with connected(Model()) as model:
            yield model
