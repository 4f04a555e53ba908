"""Publishes what each release published, and resumes from its crashes as it did. See README.md."""

import json
from pathlib import Path

import pytest

from omnifeed.connector.state.checkpoint_records import CheckpointWriter, assemble
from tests.compat import format_2
from tests.compat.format_1 import FIELDS, fields_in_use, objects, situations
from tests.compat.format_2 import joined, sealed, with_fields_of
from tests.compat.recordings import Topics, checkpoints_of, planted, recorded_checkpoints, recordings
from tests.compat.scenarios import RUN, SCENARIOS
from tests.support.cli import omnifeed

CRASHES = [
    pytest.param(SCENARIOS[scenario], recording, crash, id=f"{release}-{scenario}-{crash['checkpoint']}")
    for (release, scenario), recording in recordings().items()
    for crash in recording["crashes"]
]


def assert_same_checkpoint(found, recorded):
    """Every field that the release stored is as it left it. Requests have random ids, so only their number counts."""
    found, recorded = (
        c | {"requests": len(c["requests"]), "format_version": None} for c in (found, recorded)
    )
    assert with_fields_of(recorded, found) == recorded


def assert_same_outcome(found, recorded, is_ordered=True):
    arranged = list if is_ordered else sorted
    assert found["records"].keys() == recorded["records"].keys()
    for partition, records in recorded["records"].items():
        assert arranged(found["records"][partition]) == arranged(records), partition
    assert_same_checkpoint(found["checkpoint"], recorded["checkpoint"])


@pytest.fixture
def topics(kafka, name, tmp_path_factory):
    with Topics(kafka.brokers, name, tmp_path_factory.getbasetemp()) as topics:
        yield topics


@pytest.fixture
def run(topics, tmp_path_factory):
    def run(scenario, step, command):
        with step.source(tmp_path_factory.mktemp("source")) as uri:
            omnifeed(*command, settings=topics.settings(scenario, step) | {"source.uri": str(uri)})

    return run


@pytest.mark.parametrize("title", [title for title, scenario in SCENARIOS.items() if scenario.is_repeatable])
def test_a_scenario_publishes_what_each_release_did(topics, run, title):
    scenario = SCENARIOS[title]
    for step in scenario.steps:
        topics.damage(step.damage)
        run(scenario, step, step.command)
    found = topics.outcome()
    for (_, recorded_title), recording in recordings().items():
        if recorded_title == title:
            assert_same_outcome(found, recording, scenario.is_ordered)


@pytest.mark.parametrize(("scenario", "recording", "crash"), CRASHES)
def test_a_crash_of_the_release_is_resumed_as_the_release_did(topics, run, scenario, recording, crash):
    topics.plant(recording, crash)
    run(scenario, scenario.steps[crash["step"]], RUN)
    assert_same_outcome(topics.outcome(skip=planted(crash)), crash["resumed"], scenario.is_ordered)


@pytest.mark.parametrize("key", [key for key in recordings() if key[0] != "0.1.0"], ids="-".join)
def test_every_recorded_checkpoint_is_read_and_written_without_loss(key):
    """Format 1 is laid out otherwise, so tests/connector/state/test_codec.py has those of 0.1.0."""
    for stored in checkpoints_of(recordings()[key]):
        *parts, (_, root) = ((key.encode(), text.encode()) for key, text in sealed(stored).items())
        written = CheckpointWriter({}).records(assemble(root, dict(parts)))
        assert_same_checkpoint(joined({key.decode(): value for key, value in written}), joined(stored))


def resumed_in_format(version):
    """The checkpoints that the crashes resume from."""
    stored = (
        joined(checkpoints_of(r)[crash["checkpoint"]])
        for r in recordings().values()
        for crash in r["crashes"]
    )
    return [checkpoint for checkpoint in stored if checkpoint["format_version"] == version]


def test_every_scenario_is_recorded():
    assert {scenario for _, scenario in recordings()} == SCENARIOS.keys()


def test_the_list_of_format_1_has_exactly_the_stored_fields():
    stored = [c for c in map(json.loads, recorded_checkpoints()) if c["format_version"] == 1]
    found = {(name, frozenset(value)) for checkpoint in stored for name, value in objects(checkpoint)}
    assert found == {(name, frozenset(fields)) for name, fields in FIELDS.items()}


def test_every_field_of_format_1_is_away_from_its_default_at_some_crash():
    in_use = set().union(*map(fields_in_use, resumed_in_format(1)))
    assert in_use == {f"{name}.{field}" for name, fields in FIELDS.items() for field in fields}


def test_every_field_of_format_2_is_in_use_at_some_crash():
    made_up = json.loads(Path(__file__).with_name("format_2.json").read_text())["checkpoint"]
    every = format_2.fields_in_use(joined({key: json.dumps(value) for key, value in made_up.items()}))
    in_use = set().union(*map(format_2.fields_in_use, resumed_in_format(2)))
    # Only a snapshot that runs for seconds, or one that crashed twice, has these. `format_2.json` covers them.
    assert every - in_use <= {"generation.events", "progress.resumed_at"}


def test_the_crashes_cover_what_format_2_added():
    assert set().union(*map(format_2.situations, resumed_in_format(2))) >= {
        *("several open transactions", "diffing after a gap", "part of a snapshot in storage order"),
        *("shards at work", "shards to be fenced", "after the shards"),
    }


def test_the_crashes_cover_what_format_3_added():
    checkpoints = resumed_in_format(3)
    assert set().union(*map(format_2.situations, checkpoints)) >= {
        *("inside a branch's commit", "between a branch's commits", "a merge to be announced"),
        *("before the first chunk", "between chunks"),
        *("several open transactions", "diffing after a gap", "shards at work"),
    }
    assert set().union(*map(format_2.fields_in_use, checkpoints)) >= {
        *("streams.evidence", "streams.key_prefix", "streams.proven_rules", "path.includes"),
        *("incremental.deletes", "incremental.where"),
    }


@pytest.mark.parametrize(
    ("version", "situations"),
    [(1, situations), (2, format_2.situations), (3, format_2.situations)],
    ids=["1", "2", "3"],
)
def test_the_crashes_cover_every_phase_source_and_format(version, situations):
    checkpoints = resumed_in_format(version)
    assert set().union(*map(situations, checkpoints)) >= {
        *("live", "snapshot", "reconcile", "repair", "stale"),
        *(
            "inside a commit",
            "inside a commit that changes columns",
            "inside a commit that a stale stream skips",
        ),
        *(
            "part of a stream's commit",
            "part of a stream's snapshot",
            "part of a reconcile",
            "part of a repair",
        ),
        *("part of a view's commit", "part of a view's snapshot"),
        *("rows owed after a schema change", "deleting a dropped type's rows"),
        *("before a bridge", "inside a bridge", "after a reset to a snapshot", "after a reset to a commit"),
        "inside a commit that is published again",
    }
    assert {c["format"] for c in checkpoints} >= {"debezium", "debezium-schema", "upsert", "omnigraph"}
    for source in [("graph", "files"), ("graph", "server"), ("table", "files"), ("folder", "files")]:
        own = [situations(c) for c in checkpoints if (c["source"]["kind"], c["route"]) == source]
        assert set().union(*own) >= {"live", "snapshot", "reconcile", "inside a commit"}, source
