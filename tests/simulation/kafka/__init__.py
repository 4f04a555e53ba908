"""A model of Kafka behind the API of `confluent_kafka`. It lives in memory, and has no threads of its own.

    with connected(Model()) as model:
        Connector(source, model.brokers, "crm").once()

`test_contract.py` runs on the model and on a real broker. Whatever the model learns to do gets a test there.

It leaves out logins, ACLs, replicas, consumer groups, retention and the checking of settings. It does not
compress, so it refuses some batches that a broker would take.
"""

from tests.simulation.kafka.faults import Crash, Fault, Kind, Process, Write
from tests.simulation.kafka.model import Model
from tests.simulation.kafka.network import connected, is_model

__all__ = ["Crash", "Fault", "Kind", "Model", "Process", "Write", "connected", "is_model"]
