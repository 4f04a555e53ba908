"""Records what an installed release publishes and stores, and how it resumes after crashes. See README.md."""

import argparse
import json
import lzma
import subprocess
import tempfile
import uuid
from collections import defaultdict
from contextlib import nullcontext
from pathlib import Path

from tests.compat import format_1
from tests.compat.format_2 import ROOT, fields_in_use, generations, joined, situations
from tests.compat.recordings import (
    FOLDER,
    NAME,
    OPTIONAL_TOPICS,
    POSITIONS,
    SCRATCH,
    Topics,
    checkpoints_of,
    is_compared,
    now_ms,
    planted,
    relocated,
)
from tests.compat.scenarios import RUN, SCENARIOS, SUBSCRIBED
from tests.compat.tables import write_missing_archives
from tests.support.cli import flags
from tests.support.kafka import Cluster, delete_topics
from tests.support.processes import Server


class Recorder:
    def __init__(self, binary, brokers, scratch):
        self._binary, self._brokers, self._scratch = binary, brokers, scratch
        self._covered = set()

    def record(self, scenario):
        with self._new_topics() as topics:
            ends, schemas = [], []
            for step in scenario.steps:
                topics.damage(step.damage)
                if step.follow_until:
                    self._follow(topics, scenario, step)
                else:
                    self._run(topics, scenario, step, step.command)
                ends.append(now_ms())
                schemas.append(topics.schemas())
            log = topics.read()
            times, written = zip(*_written_checkpoints(log), strict=True)
            recording = {
                "partitions": scenario.settings(scenario.steps[0])["kafka.partitions"],
                "configs": topics.configs(),
                "checkpoints": written,
                "crashes": [],
                **topics.outcome(),
            }
        checkpoints = list(map(joined, checkpoints_of(recording)))
        for index in self._choose(scenario, checkpoints):
            checkpoint, step = checkpoints[index], sum(end < times[index] for end in ends)
            crash = {
                "checkpoint": index,
                "step": _resuming_step(scenario, step, checkpoint),
                "schemas": schemas[step],
                **_left_behind(log, recording, checkpoint, times[index]),
            }
            recording["crashes"].append(crash | {"resumed": self._resume(scenario, recording, crash)})
        return recording

    def record_subscriber(self, scenario):
        """For each step, the positions and state files that it can leave, and the events that follow each."""
        command = [Path(self._binary).with_name("python"), "-P", Path(__file__).with_name("subscriber.py")]
        scratch, found = tempfile.mkdtemp(dir=self._scratch), []
        for index, step in enumerate(scenario.steps):
            if step.command != RUN:
                continue
            with self._source(step) as uri:
                request = {
                    "source": str(uri),
                    "settings": scenario.subscriber_settings(step),
                    "scratch": scratch,
                }
                answer = subprocess.check_output(command, input=json.dumps(request), text=True, timeout=300)
            for each in json.loads(answer):
                found.append(each | {"step": index, "text": relocated(each["text"], self._scratch, SCRATCH)})
        return found

    def note(self, scenario, recording):
        """Takes the crashes of a finished recording as covered, so that a run can be taken up again."""
        checkpoints = checkpoints_of(recording)
        for crash in recording["crashes"]:
            self._covered |= _shown_by(joined(checkpoints[crash["checkpoint"]]), scenario)

    def _choose(self, scenario, checkpoints):
        """The indexes of a few that show each situation and each field that no earlier crash had. At least one."""
        shown = [_shown_by(checkpoint, scenario) for checkpoint in checkpoints]
        wanted, chosen = set().union(*shown) - self._covered, []
        while wanted:
            chosen.append(max(range(len(shown)), key=lambda index: len(shown[index] & wanted)))
            wanted -= shown[chosen[-1]]
        return sorted(chosen) or [len(checkpoints) // 2]

    def _resume(self, scenario, recording, crash):
        with self._new_topics() as topics:
            topics.plant(recording, crash)
            self._run(topics, scenario, scenario.steps[crash["step"]], RUN)
            return topics.outcome(skip=planted(crash))

    def _new_topics(self):
        topics = Topics(self._brokers, f"t{uuid.uuid4().hex[:10]}", self._scratch)
        topics.callback(delete_topics, self._brokers, topics.name)
        return topics

    def _source(self, step):
        return step.source(Path(tempfile.mkdtemp(dir=self._scratch)))

    def _run(self, topics, scenario, step, command):
        with self._source(step) as uri:
            settings = flags(topics.settings(scenario, step) | {"source.uri": str(uri)})
            done = subprocess.run(
                [self._binary, *command, *settings], capture_output=True, text=True, timeout=300
            )
        assert done.returncode == 0, f"{command} exited with {done.returncode}: {done.stdout}{done.stderr}"

    def _follow(self, topics, scenario, step):
        def has_finished():
            markers = topics.read().get("transaction/0", ())
            return (
                sum(json.loads(value)["status"] == "END" for _, (_, value, _) in markers) >= step.follow_until
            )

        with self._source(step) as uri:
            settings = flags(topics.settings(scenario, step) | {"source.uri": str(uri)})
            with Server([self._binary, "run", *settings], self._scratch / "run.log") as service:
                service.wait_until(lambda: "Following" in service.output(), "it has its topics")
                service.wait_until(has_finished, "its transactions have ended")


def _written_checkpoints(log):
    """Each checkpoint's time, and the {key: text} that it wrote. Format 1 is the text of its one record."""
    written = {}
    for at, (key, text, _) in log["checkpoint/0"]:
        written[key] = text
        if key == ROOT:
            yield at, text if json.loads(text)["format_version"] == 1 else written
            written = {}


def _situations(checkpoint):
    return format_1.situations(checkpoint) if checkpoint["format_version"] == 1 else situations(checkpoint)


def _shown_by(checkpoint, scenario):
    setting = scenario.feature or (checkpoint["source"]["kind"], checkpoint["route"])
    return {(setting, situation) for situation in _situations(checkpoint)} | fields_in_use(checkpoint)


def _resuming_step(scenario, step, checkpoint):
    """The source moves on while the connector is down, unless that would cut a snapshot short."""
    following = scenario.steps[step + 1 :]
    if following and following[0].command == RUN:
        return step + (not following[0].gap or _situations(checkpoint) == {"live"})
    return step


def _left_behind(log, recording, checkpoint, sent_at):
    """The topics when this checkpoint was committed. Its root is the last record that its transaction sends."""
    before = {partition: [r for at, r in timed if at <= sent_at] for partition, timed in log.items()}
    held = {
        partition: len(records) for partition, records in before.items() if records and is_compared(partition)
    }
    named = {
        s["topic"]["name"].removeprefix(f"{NAME}.") for s in checkpoint["streams"].values() if s["topic"]
    }
    optional = recording["configs"].keys() & OPTIONAL_TOPICS
    left = {
        "topics": sorted(named | optional | {partition.split("/")[0] for partition in held}),
        "held": held,
        "requests": [record for record in before["control/0"] if record[0].startswith("request:")],
    }
    if "shards/0" not in log:
        _check_cut(recording, checkpoint, held)
    elif before["shards/0"]:
        left["of_shards"] = {"shards/0": before["shards/0"]}
    elif generations(checkpoint):
        left["of_shards"] = _first_transaction_of_a_shard(log, checkpoint)
    return left


def _first_transaction_of_a_shard(log, checkpoint):
    """Shards commit between two checkpoints, so a crash can leave records that follow the last one."""
    _, progress = log["shards/0"][0]
    (stream,) = checkpoint["streams"].values()
    shard = stream["progress"]["shards"][int(progress[0].rpartition("-")[2])]
    numbers = range(shard["seq"], shard["seq"] + sum(json.loads(progress[1])["events"].values()))
    found = defaultdict(list, {"shards/0": [progress]})
    for partition in filter(is_compared, log):
        for _, record in log[partition]:
            if _seq(record) in numbers:
                found[partition].append(record)
    return found


def _seq(record):
    _, value, headers = record
    if seq := dict(headers).get("omnifeed.seq"):
        return int(seq)
    event = json.loads(value) if value and value.startswith("{") else {}
    return event.get("payload", event).get("source", {}).get("seq")


def _check_cut(recording, checkpoint, held):
    """The cut goes by timestamps, so the events' own numbers must confirm it."""
    for partition, records in recording["records"].items():
        for at, seq in enumerate(map(_seq, records)):
            assert not seq or (seq <= checkpoint["seq"]) == (at < held.get(partition, 0)), (partition, at)


def _kept(path, record, scenario):
    """What the file holds. It is recorded first if it is missing."""
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(lzma.compress(json.dumps(record(scenario)).encode()))
    return json.loads(lzma.decompress(path.read_bytes()))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary", help="the release's `omnifeed` command, which has its `python` beside it")
    parser.add_argument("scenarios", nargs="*", help="by default, all that this release has no recording of")
    parser.add_argument("--brokers", help="by default, a broker is started")
    options = parser.parse_intermixed_args()
    version = subprocess.check_output([options.binary, "--version"], text=True).split()[-1]
    names = options.scenarios or [name for name, scenario in SCENARIOS.items() if scenario.is_for(version)]
    write_missing_archives()
    with (
        nullcontext(options) if options.brokers else Cluster() as kafka,
        tempfile.TemporaryDirectory() as scratch,
    ):
        recorder = Recorder(options.binary, kafka.brokers, Path(scratch).resolve())
        for name in names:
            scenario, file = SCENARIOS[name], f"{version}/{name}.json.xz"
            recording = _kept(FOLDER / file, recorder.record, scenario)
            recorder.note(scenario, recording)
            print(f"{name}: {len(recording['checkpoints'])} checkpoints, {len(recording['crashes'])} crashes")
            if name in SUBSCRIBED:
                print(
                    f"{name}: {len(_kept(POSITIONS / file, recorder.record_subscriber, scenario))} positions"
                )


if __name__ == "__main__":
    main()
