"""Gives a model an address, so that the clients of this process that are made for that address reach the model."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from unittest.mock import patch

import confluent_kafka
import confluent_kafka.admin

from tests.simulation.kafka.admin import AdminClient
from tests.simulation.kafka.consumer import Consumer
from tests.simulation.kafka.model import Model
from tests.simulation.kafka.producer import Producer
from tests.support.processes import free_port

# The modules that make clients.
_MAKERS = ("omnifeed.connector.sinks.kafka.clients", "tests.support.kafka")
_CLIENTS = {
    "AdminClient": (confluent_kafka.admin.AdminClient, AdminClient),
    "Consumer": (confluent_kafka.Consumer, Consumer),
    "Producer": (confluent_kafka.Producer, Producer),
}

_models: dict[str, Model] = {}
_unused: list[str] = []


def is_model(brokers: str) -> bool:
    return brokers in _models


@contextmanager
def connected(model: Model) -> Iterator[Model]:
    """Sets `model.brokers` to a loopback port on which nothing listens. Other addresses get real clients."""
    model.brokers = _unused.pop() if _unused else f"127.0.0.1:{free_port()}"
    with ExitStack() as stack:
        stack.callback(_unused.append, model.brokers)
        stack.enter_context(patch.dict(_models, {model.brokers: model}))
        for module in _MAKERS:
            for name, kinds in _CLIENTS.items():
                stack.enter_context(patch(f"{module}.{name}", partial(_client, *kinds)))
        yield model


def _client(real, modelled, config: dict):
    model = _models.get(config["bootstrap.servers"])
    return modelled(model, config) if model else real(config)
