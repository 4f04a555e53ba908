"""A connector that is idle for longer than the brokers remember its transactional id."""

import time
from contextlib import closing

import pyarrow as pa
import pytest

from omnifeed.connector.runtime.service import Service
from omnifeed.connector.settings.load import load_settings
from omnifeed.connector.telemetry.metrics import Metrics
from tests.support.cli import Connector, Samples, flags
from tests.support.kafka import Cluster
from tests.support.topics import Published
from tests.support.writer import GraphWriter

FORGETFUL = {
    "transactional.id.expiration.ms": 3000,
    "transaction.remove.expired.transaction.cleanup.interval.ms": 200,
}


@pytest.mark.systems
def test_an_expired_transactional_id_is_a_renewal_and_no_outage(tmp_path, name, caplog):
    caplog.set_level("INFO", "omnifeed")
    graph, metrics = GraphWriter(tmp_path / "g.omni", {"Doc": {"n": pa.int32()}}), Metrics(name)
    graph.commit(append={"Doc": [{"id": "a"}]})
    with Cluster(properties=FORGETFUL) as cluster:
        connector = Connector(graph.path, cluster.brokers, name)
        settings = load_settings(None, flags(connector._all(None))[1::2], variables=False)
        with closing(Service(settings, metrics)) as service:
            service.poll()
            time.sleep(5)
            graph.commit(append={"Doc": [{"id": "b"}]})
            for _ in range(2):
                service.poll()
                assert service.health.unready is None
        assert "Kafka has forgotten the producer" in caplog.text
        assert Samples(metrics.text().decode())("errors_total") == 0
        assert [event["after"]["id"] for event in Published(connector).check().events()] == ["a", "b"]
