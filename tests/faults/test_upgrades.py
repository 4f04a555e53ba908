"""From checkpoint format 1 to the present one. The tests that run the older release need its path in TEST_OLDER_OMNIFEED."""

import json

import pytest

from omnifeed.connector.state.codec import FORMAT_VERSION
from tests.compat.format_1 import situations
from tests.compat.recordings import Topics, recordings
from tests.compat.scenarios import RUN, SCENARIOS
from tests.compat.test_recordings import assert_same_outcome
from tests.faults import rounds, upgrades
from tests.faults.folder_rig import FolderRig
from tests.faults.kafka_proxy import KafkaProxy
from tests.faults.nursery import Forked
from tests.faults.rig import Rig
from tests.support.cli import Connector, flags
from tests.support.kafka import read_topic

needs_the_release = pytest.mark.skipif(not upgrades.OLDER, reason=f"{upgrades.VARIABLE} is not set")


@needs_the_release
@pytest.mark.parametrize(
    ("kind", "upgrade"),
    [(Rig, upgrades.upgrade_in_a_snapshot), (FolderRig, upgrades.upgrade_in_a_large_commit)],
)
def test_an_upgrade_in_the_middle_of_long_work(make_rig, kafka, kind, upgrade):
    assert rounds.play(make_rig(kafka, kind), [upgrades.start_the_older_release, upgrade]) > 200


@needs_the_release
def test_the_release_refuses_the_present_format_and_changes_nothing(rig):
    rig.at_rest()
    before, rig.program = rig.read(), upgrades.OLDER
    for command in (["run"], ["status"], ["reset", "--to", "snapshot", "--yes"]):
        older = rig.fork(*command)
        assert older.wait() == 3, older.output()
        assert f"format version {FORMAT_VERSION}, which a newer release" in older.output()
        assert "Traceback" not in older.output()
    after, rig.program = rig.read(), None
    claims = {record.key for record in before.pop("control")}
    assert {record.key for record in after.pop("control")} == claims
    assert after == before
    rig.source.write()
    assert rig.judge() > 200
    assert "taken over" not in rig.connector.output()
    assert rig.connector.metric("transactions_total", outcome="fenced") == 0


@pytest.mark.parametrize(
    ("scenario", "situation"),
    [("folder", "part of a stream's commit"), ("graph-views", "part of a stream's snapshot")],
)
def test_a_crash_during_the_migration_loses_nothing(nursery, kafka, name, tmp_path, scenario, situation):
    recording, scenario, topics = (
        recordings()["0.1.0", scenario],
        SCENARIOS[scenario],
        Topics(kafka.brokers, name),
    )
    crash = next(
        crash
        for crash in recording["crashes"]
        if situation in situations(json.loads(recording["checkpoints"][crash["checkpoint"]]))
    )
    topics.plant(recording, crash)
    step, planted = scenario.steps[crash["step"]], read_topic(kafka.brokers, f"{name}.checkpoint")
    with step.source(tmp_path) as uri, KafkaProxy(kafka.brokers) as proxy:
        settings = scenario.settings(step) | {"kafka.client": {"compression.type": "none"}}
        own = {"source.uri": str(uri), "kafka.brokers": proxy.brokers, "name": name}
        children = []
        for api, act in upgrades.interruptions(lambda: children[-1]):
            proxy.trap(upgrades.migrating(api), act)
            children.append(Forked(nursery, ["run", *flags(settings | own)], tmp_path / f"{api}.log"))
            assert children[-1].wait() == -9, children[-1].output()
            assert read_topic(kafka.brokers, f"{name}.checkpoint", wait_open=False) == planted
        Connector(uri, kafka.brokers, name, settings)(*RUN)
    outcome = topics.outcome(skip=crash["held"])
    assert outcome["checkpoint"]["format_version"] == FORMAT_VERSION
    assert_same_outcome(outcome, crash["resumed"])
