"""A deleted topic is the trouble of the source whose topic it was."""

import shutil
from contextlib import closing

import pytest

from tests.connector.catalog.test_topic_template import delete_topics
from tests.connector.ops.test_pause import ByHand
from tests.support.cli import Connector
from tests.support.processes import wait_until
from tests.support.tenants import folder
from tests.support.topics import Published


@pytest.fixture
def connector(tmp_path, kafka, name):
    folder(tmp_path, "acme"), folder(tmp_path, "bolt")
    connector = Connector(tmp_path / "*", kafka.brokers, name)
    connector.once()
    return connector


def keys(connector, source):
    return set(Published(connector).replay(f"{source}.table.users"))


def test_the_others_go_on_when_a_topic_is_deleted_while_it_runs(connector, tmp_path):
    topic = f"{connector.name}.acme.table.users"
    with closing(ByHand(connector)) as running:
        running.poll()
        delete_topics(connector.brokers, topic)
        folder(tmp_path, "acme", ids=(2,)), folder(tmp_path, "bolt", ids=(2,))
        wait_until(lambda: running.poll() or running.service.is_at_head, "it went on")
        assert running.metric("source_state", source="acme", state="halted", reason="topic") == 1
        assert keys(connector, "bolt") == {1, 2}
    assert f"omnifeed resnapshot {topic}" in connector.once(status=3).messages
    connector("resnapshot", topic)
    connector.once()
    assert keys(connector, "acme") == {1, 2}


def test_a_tenant_can_be_removed_together_with_its_topics(connector, tmp_path):
    shutil.rmtree(tmp_path / "acme")
    delete_topics(connector.brokers, f"{connector.name}.acme.table.users")
    folder(tmp_path, "bolt", ids=(2,))
    connector.once(status=3)
    assert keys(connector, "bolt") == {1, 2}
    assert connector("resnapshot", "bolt").stdout == "Published again: bolt/users.\n"
    connector("reset", "acme", "--to", "snapshot", "--yes")
    connector.once()
