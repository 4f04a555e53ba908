"""Every release must go on from the positions in `positions/`. Add to them; never rewrite them.

A state file of format 1 holds a position and a newline, so each single file is tried both ways.
"""

import json
import lzma
from contextlib import nullcontext

import pytest

from omnifeed.connector import subscribe
from omnifeed.connector.sinks.position import FORMAT_VERSION
from tests.compat import subscriber
from tests.compat.recordings import POSITIONS, SCRATCH, relocated
from tests.compat.scenarios import SCENARIOS, SUBSCRIBED, tables

PATHS = sorted(POSITIONS.glob("*.json"))
RECORDED = sorted(POSITIONS.glob("*/*.json.xz"))


def events(batches):
    """In words, since a later release may cut the batches elsewhere."""
    found = []
    for batch in batches:
        found += [f"{batch.type} truncate"] * batch.truncate
        found += [f"{batch.type} {row['op']} {row['key']['id']}" for row in batch.to_table().to_pylist()]
    return found


@pytest.mark.parametrize("resume", ["position", "state"])
@pytest.mark.parametrize("path", PATHS, ids=lambda path: path.stem)
def test_a_stored_position_gives_what_it_gave_when_it_was_written(path, resume, recorded, tmp_path):
    stored = json.loads(path.read_text())
    (tmp_path / "state").write_text(stored["position"] + "\n")
    given = {resume: stored["position"] if resume == "position" else tmp_path / "state"}
    is_graph = stored["source"] == "basics"
    with nullcontext(recorded("basics").graph) if is_graph else tables(stored["source"])(tmp_path) as source:
        found = events(subscribe(source, follow=False, settings=stored["settings"], **given))
    assert found == stored["then"] != []


@pytest.mark.parametrize(
    "path", RECORDED, ids=lambda path: f"{path.parent.name}-{path.name.partition('.')[0]}"
)
def test_what_a_subscriber_left_at_a_crash_gives_what_it_gave_the_release(path, tmp_path_factory):
    scenario, crashes = SCENARIOS[path.name.partition(".")[0]], json.loads(lzma.decompress(path.read_bytes()))
    assert {crash["kind"] for crash in crashes if crash["then"]} == {"position", "state"}
    for index, step in enumerate(scenario.steps):
        scratch, settings = tmp_path_factory.mktemp("source"), scenario.subscriber_settings(step)
        with step.source(scratch) as source:
            for crash in (crash for crash in crashes if crash["step"] == index):
                text = relocated(crash["text"], SCRATCH, scratch.parent)
                found = subscriber.resume(source, settings, crash["kind"], text, scratch)
                assert found == crash["then"], (index, crash["moment"])


def test_every_subscribed_scenario_is_recorded():
    assert {path.name.partition(".")[0] for path in RECORDED} == set(SUBSCRIBED)


def test_the_newest_format_has_been_recorded():
    assert any(
        json.loads(path.read_text())["position"].startswith(f"omnifeed:{FORMAT_VERSION}:") for path in PATHS
    )
