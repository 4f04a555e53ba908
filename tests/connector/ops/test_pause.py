"""`pause` and `resume`: with no connector running, in the middle of a poll, and against a real process."""

import shutil
import signal
from contextlib import closing

import lance
import pyarrow as pa
import pytest

from omnifeed.connector.runtime.service import Service
from omnifeed.connector.settings.load import load_settings
from omnifeed.connector.sinks.kafka.clients import Clients
from omnifeed.connector.sinks.kafka.control import Control
from omnifeed.connector.sinks.kafka.topics import Topics
from omnifeed.connector.state.pauses import Pauses
from omnifeed.connector.telemetry.metrics import Metrics
from omnifeed.connector.telemetry.sources import MAX_TYPE_LABELS
from omnifeed.store.address import Address, scoped_id
from omnifeed.store.errors import NoSource
from omnifeed.store.model import WHOLE, Kind, Type
from tests.connector.catalog.test_topic_template import delete_topics
from tests.support.cli import Connector, Samples, flags
from tests.support.processes import wait_until
from tests.support.tables import summary, write
from tests.support.topics import Published


@pytest.fixture
def connector(tmp_path, kafka, name):
    for table in "ab":
        write(tmp_path / f"db/{table}.lance", {"id": [1]})
    connector = Connector(tmp_path / "db", kafka.brokers, name, {"source.key": ["id"], "on_halt": "hold"})
    connector.once()
    return connector


def add(connector, *ids, tables="ab"):
    for table in tables:
        write(connector.source / f"{table}.lance", {"id": list(ids)})


def published(connector):
    found = Published(connector)
    return [summary(found.events(f"table.{table}")) for table in "ab"]


def status(connector):
    return connector("status", "--json").lines[0]


class ByHand:
    """A running connector, whose polls and whose operator the test drives."""

    def __init__(self, connector, settings=None):
        self.settings = load_settings(None, flags(connector._all(settings))[1::2], variables=False)
        self.metrics = Metrics(connector.name)
        self.service = Service(self.settings, self.metrics)

    def set_paused(self, place, is_paused=True):
        with closing(Control(Topics(Clients(self.settings)))) as control:
            control.set_paused(place, is_paused=is_paused)
        self.service.watch()

    def poll(self):
        for _ in self.service.steps():
            pass
        self.service.watch()
        assert self.service.failure is None

    def metric(self, name, **labels):
        return Samples(self.metrics.text().decode())(name, **labels)

    def close(self):
        self.service.close()


def test_a_pause_covers_what_is_inside_it_and_nothing_beside_it():
    places = [
        Address("acme"),
        Address("acme", "t"),
        Address("acme", "t", "dev"),
        Address("acme2"),
        Address(None, "t"),
    ]

    def covered(address):
        return [Pauses(frozenset({address.name})).covers(each.name) for each in places]

    assert covered(Address()) == [True] * 5
    assert covered(Address("acme")) == [True, True, True, False, False]
    assert covered(Address("acme", "t")) == [False, True, True, False, False]
    assert covered(Address(None, "t")) == [False, False, False, False, True]


def test_a_paused_table_waits_across_runs_with_its_lag_and_loses_nothing(connector):
    assert "Paused: a." in connector("pause", "A").stdout
    for id in (2, 3):
        add(connector, id)
        assert "apart from what is paused" in connector.once().messages
    assert published(connector) == ["r1", "r1 c2 c3"]
    assert status(connector)["paused"] == [{"name": "a", "source": None, "table": "a", "commits_behind": 2}]
    assert "a (2 behind)" in connector("status").stdout
    assert "omnifeed resume a" in connector("status", "--wait", status=4).messages
    assert "Still paused: a." in connector("resume").stdout
    connector("resume", "a")
    connector.once()
    assert published(connector) == ["r1 c2 c3"] * 2
    assert status(connector)["paused"] == []


def test_a_wait_ends_well_if_what_is_paused_is_not_behind(connector):
    connector("pause")
    connector("status", "--wait", "--timeout", "5")


def test_a_paused_connector_publishes_nothing_and_stays_paused_through_a_reset(connector):
    connector("pause")
    add(connector, 2)
    connector.once()
    connector("reset", "--to", "snapshot", "--yes")
    connector.once()
    assert published(connector) == ["r1", "r1"]
    connector("status", "--wait", status=4)
    connector("resume")
    connector.once()
    assert published(connector) == ["r1 r1 r2"] * 2


def test_a_request_for_a_paused_table_waits_for_it_alone(connector):
    connector("pause", "a")
    asked = connector("resnapshot")
    assert "since a is paused" in asked.messages and asked.stdout.startswith("Requested")
    connector.once()
    assert published(connector) == ["r1", "r1 r1"]
    connector("resume", "a")
    connector.once()
    assert published(connector) == ["r1 r1"] * 2


def test_a_name_that_fits_nothing_pauses_nothing(connector):
    assert "Choose from: a, b." in connector("pause", "a", "c", status=2).messages
    assert status(connector)["paused"] == []


def test_a_table_can_be_paused_before_the_connector_has_seen_it(connector):
    add(connector, 1, tables="c")
    connector("pause", "c")
    connector.once()
    assert list(status(connector)["checkpoint"]) == ["a", "b"]


def test_a_paused_table_that_is_away_for_a_while_is_no_gap(connector, tmp_path):
    connector("pause", "a")
    shutil.move(connector.source / "a.lance", tmp_path / "away")
    connector.once()
    shutil.move(tmp_path / "away", connector.source / "a.lance")
    connector("resume", "a")
    add(connector, 2)
    connector.once()
    assert published(connector) == ["r1 c2"] * 2


def test_a_deleted_topic_is_filled_again_only_after_the_resume(connector):
    topic = f"{connector.name}.table.a"
    connector("pause", "a")
    delete_topics(connector.brokers, topic)
    refusal = connector("resnapshot", topic, status=2).messages
    assert "during a pause" in refusal and "omnifeed resume a" in refusal
    assert "table.a" not in Published(connector).data
    connector("resume", "a")
    connector("resnapshot", topic)
    assert published(connector) == ["r1", "r1"]


@pytest.mark.parametrize("comes_back", [True, False])
def test_a_restart_during_a_pause_does_not_halt_for_a_source_that_is_away(connector, tmp_path, comes_back):
    del connector.settings["on_halt"]
    connector("pause")
    add(connector, 2)
    shutil.move(connector.source, tmp_path / "away")
    with closing(ByHand(connector)) as running:
        running.poll()
        assert (running.metric("halted"), running.metric("paused")) == (0, 1)
        assert running.service.health.unready is None
        if comes_back:
            shutil.move(tmp_path / "away", connector.source)
        connector("resume")
        service = running.service
        wait_until(lambda: service.poll() or service.is_at_head or service.failure, "it tried again")
        assert isinstance(service.failure, NoSource) != comes_back
    assert published(connector) == ["r1 c2" if comes_back else "r1"] * 2


@pytest.mark.parametrize("place", ["a", WHOLE])
def test_a_pause_ends_the_alarm_of_a_halt_and_a_resume_brings_it_back(connector, place):
    add(connector, 9, 9, tables="a")
    with closing(ByHand(connector)) as running:
        running.poll()
        assert running.metric("halted") == 1
        running.set_paused(place)
        running.poll()
        assert (running.metric("halted"), running.metric("paused"), running.metric("lag_commits")) == (
            0,
            1,
            1,
        )
        assert running.service.health.unready is None
        running.set_paused(place, False)
        running.poll()
        assert running.metric("halted") == 1


@pytest.mark.parametrize("source", ["db", "db/a.lance"])
def test_a_pause_holds_in_the_middle_of_a_large_commit(tmp_path, kafka, name, source):
    write(tmp_path / "db/a.lance", {"id": [0]})
    chosen = {"source.key": ["id"], "kafka.max_transaction_events": 20}
    connector = Connector(tmp_path / source, kafka.brokers, name, chosen)
    connector.once()
    write(tmp_path / "db/a.lance", {"id": list(range(1, 400))})
    place = "a" if source == "db" else WHOLE
    with closing(ByHand(connector)) as running:
        at_pause = None
        for _ in running.service.steps():
            if running.metrics.events and not running.service.target.pauses.places:
                running.set_paused(place)
            if running.service.pauses.places and at_pause is None:
                at_pause = running.metrics.events
        at_pause = at_pause or running.metrics.events
        running.poll()
        assert running.service.pauses.places == {place}
        assert 0 < at_pause == running.metrics.events < 399
        running.set_paused(place, False)
        running.poll()
    events = Published(connector).check().events()
    assert summary(events) == " ".join(["r0", *(f"c{id}" for id in range(1, 400))])


@pytest.mark.real_kafka
def test_a_running_connector_confirms_and_a_frozen_one_is_fenced(connector, tmp_path):
    with connector.start(tmp_path) as running:
        running.wait_ready()
        assert connector("pause", "a").stdout == "Paused: a.\n"
        add(connector, 2)
        running.wait_until(lambda: running.metric("events_total", type="b"), "the other table went on")
        running.wait_until(lambda: running.metric("lag_commits") == 1, "the lag showed")
        running.process.send_signal(signal.SIGSTOP)
        try:
            assert "No connector is publishing" in connector("pause").stdout
            add(connector, 3)
        finally:
            running.process.send_signal(signal.SIGCONT)
        running.wait_until(lambda: status(connector)["state"] == "paused", "it heard of the pause")
        assert published(connector) == ["r1", "r1 c2"]
        connector("resume")
        connector("resume", "a")
        connector("status", "--wait")
    assert published(connector) == ["r1 c2 c3"] * 2


def test_a_tables_path_pauses_that_table_and_not_the_connector(connector):
    paused = connector(
        "pause", connector.source / "a.lance", settings={"source.uri": str(connector.source / "a.lance")}
    )
    assert paused.stdout.startswith("Paused: a.")
    assert connector("pause", connector.source).stdout.startswith("Paused: the connector")


def test_a_tables_branches_pause_with_it(connector):
    connector.settings["source.branches"] = ["*"]
    connector.once()
    connector("pause", "a")
    for table in "ab":
        branch = lance.dataset(connector.source / f"{table}.lance").create_branch("dev")
        lance.write_dataset(pa.table({"id": [2]}, schema=branch.schema), branch, mode="append")

    def followed():
        connector.once()
        return [each["table"] for each in status(connector)["branches"] if each["commits_behind"] == 0]

    assert followed() == ["b"]
    assert "since a is paused" in connector("status", "--wait", status=4).messages
    connector("resume", "a")
    assert followed() == ["a", "b"]


@pytest.fixture
def tenants(tmp_path, kafka, name):
    for table in ("acme/a", "acme/b", "bolt/a", "core/a", "dyne/a"):
        write(tmp_path / f"tenants/{table}.lance", {"id": [1]})
    chosen = {"source.key": ["id"], "on_halt": "hold"}
    connector = Connector(tmp_path / "tenants/*", kafka.brokers, name, chosen)
    connector.once()
    return connector


def test_status_and_metrics_show_each_source_the_troubled_ones_first(tenants, tmp_path):
    tenants("pause", "core")
    assert tenants("pause", "acme/b").stdout.startswith("Paused: acme/b.")
    for table in ("acme/a", "acme/b", "bolt/a", "core/a"):
        write(tmp_path / f"tenants/{table}.lance", {"id": [2]})
    write(tmp_path / "tenants/dyne/a.lance", {"id": [9, 9]})
    expected = [("dyne", "halted", 1), ("core", "paused", 1), ("acme", "partly paused", 1), ("bolt", "ok", 0)]
    with closing(ByHand(tenants)) as running:
        running.poll()
        for source, state, behind in expected:
            assert running.metric("source_state", source=source, state=state) == 1
            assert running.metric("source_lag_commits", source=source) == behind
            assert running.metric("source_events_total", source=source) == (source in ("acme", "bolt"))
        assert running.metric("source_state", source="dyne", reason="bad_key") == 1
        assert (
            len([s for s in Samples(running.metrics.text().decode()).all if s.labels.get("source") == "bolt"])
            == 6
        )
    rows = status(tenants)["sources"]
    assert [(row["source"], row["state"], row["commits_behind"]) for row in rows] == expected
    assert (rows[0]["reason"], "9" in rows[0]["message"]) == ("bad_key", True)
    lines = tenants("status").stdout.splitlines()[-4:]
    assert [line.split()[0] for line in lines] == ["dyne", "core", "acme", "bolt"]
    tenants("resume", "core", "acme/b")
    tenants.once(status=3)
    assert [row["state"] for row in status(tenants)["sources"]] == ["halted", "ok", "ok", "ok"]


def test_a_paused_source_that_disappears_raises_no_alarm(tenants, tmp_path):
    tenants("pause", "bolt")
    shutil.rmtree(tmp_path / "tenants/bolt")
    tenants.once()
    assert status(tenants)["sources"][0]["state"] == "paused"


def test_one_source_has_no_series_of_sources_or_pauses(connector):
    with closing(ByHand(connector)) as running:
        running.poll()
        samples = Samples(running.metrics.text().decode()).all
    assert samples and not [sample for sample in samples if "source" in sample.labels]


def test_the_series_of_types_stop_growing_with_the_sources():
    metrics, counts = Metrics("many"), []
    for n in range(2 * MAX_TYPE_LABELS):
        metrics.expect(Type(Kind.TABLE, scoped_id(Address(f"s{n}").name, "t"), f"t{n}"))
        if n in (MAX_TYPE_LABELS, 2 * MAX_TYPE_LABELS - 1):
            counts.append(len(Samples(metrics.text().decode()).all))
    assert counts[0] == counts[1]


def test_a_source_that_cannot_be_read_hides_no_others_lag(tenants, tmp_path):
    for manifest in (tmp_path / "tenants/bolt/a.lance/_versions").iterdir():
        manifest.write_bytes(b"damaged")
    shutil.rmtree(tmp_path / "tenants/dyne")
    tenants.once(status=3)
    write(tmp_path / "tenants/core/a.lance", {"id": [2]})
    rows = [(row["source"], row["state"], row["commits_behind"]) for row in status(tenants)["sources"]]
    assert rows == [("bolt", "halted", 1), ("dyne", "halted", 1), ("core", "behind", 1), ("acme", "ok", 0)]
