"""The recording `agents-1`, whose branches come and go, and what a consumer makes of the topics of branches."""

import json
import shutil
from collections import Counter
from pathlib import Path
from urllib.parse import quote

from omnifeed.store import open_source
from tests.support.graphs import _unpacked, lines


class Agents:
    """`graph` is at one stage of the recording, and can be moved to a later one in place."""

    def __init__(self, into):
        self._folder = Path(_unpacked("agents-1").name, "agents-1")
        self.stages = json.loads((self._folder / "stages.json").read_text())
        self.graph = Path(into, "graph.omni")
        self.go_to(0)

    def go_to(self, stage):
        source = self._folder / f"stages/{stage}/graph.omni"
        wanted = {path.relative_to(source) for path in source.rglob("*") if path.is_file()}
        for path in list(self.graph.rglob("*")):
            if path.is_file() and path.relative_to(self.graph) not in wanted:
                path.unlink()
        for name in wanted:
            target = self.graph / name
            if not (target.exists() and target.read_bytes() == (source / name).read_bytes()):
                target.parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(source / name, target)
        self.stage = stage

    def commit_ids(self, branch):
        return {commit.id for commit in open_source(self.graph, branch=branch).commits()}

    def export(self, branch):
        """The engine's own, as {(type, id): flat image}."""
        rows = {}
        for row in lines((self._folder / f"stages/{self.stage}/{quote(branch, safe='')}.jsonl").read_text()):
            ends = {"src": row["from"], "dst": row["to"]} if "edge" in row else {}
            rows[row.get("type") or row["edge"], row["data"]["id"]] = row["data"] | ends
        return rows


def is_of_branches(topic):
    return topic.split(".")[0] in ("branch", "branches", "branch-transaction", "branch-schema")


def trunk_records(published):
    """The main topics, less what may differ between two runs: `seq` and the clocks."""

    def plain(value):
        if not isinstance(value, dict):
            return value
        return {name: plain(item) for name, item in value.items() if name not in ("seq", "ts_ms")}

    return {
        topic: [(record.key, record.value and plain(record.json())) for record in records]
        for topic, records in published.topics.items()
        if not is_of_branches(topic) and topic not in ("checkpoint", "control")
    }


def outline(published):
    """Each record of a branch's life as its event and branch, and where it is merged into."""
    lives = published.values("branches")
    assert [life["seq"] for life in lives] == list(range(1, len(lives) + 1))
    return [tuple(filter(None, (life["event"], life["branch"] or "?", life["into"]))) for life in lives]


def branch_events(published, branch=None):
    """In the order of `seq`."""
    topics = [topic for topic in published.topics if topic.startswith("branch.")]
    events = [event for topic in topics for event in published.values(topic)]
    events.sort(key=lambda event: event["source"]["seq"])
    return [event for event in events if branch in (None, event["source"]["branch"])]


def replayed(rows, events):
    """Applies events to rows that are keyed by type and id. Each before image must be the row that it replaces."""
    rows = dict(rows)
    for event in events:
        key = event["source"]["table"], (event["after"] or event["before"])["id"]
        assert rows.pop(key, None) == event["before"]
        if event["after"]:
            rows[key] = event["after"]
    return rows


def rows_of(published, commit_ids):
    """A branch's rows from the topics alone: each commit of its history, whichever topic that is in."""
    events = [event for topic in published.topics if "." in topic for event in published.values(topic)]
    events.sort(key=lambda event: event["source"]["seq"])
    return replayed({}, [event for event in events if event["source"]["commit_id"] in commit_ids])


def check_markers(published):
    """Every branch's event is in one transaction, which has one BEGIN and one END that counts right."""
    events, markers = branch_events(published), published.values("branch-transaction")
    assert len({event["source"]["seq"] for event in events}) == len(events)
    counts = Counter(event["transaction"]["id"] for event in events)
    assert Counter((marker["status"], marker["id"]) for marker in markers) == {
        (status, id): 1 for id in counts for status in ("BEGIN", "END")
    }
    assert {marker["id"]: marker["event_count"] for marker in markers if marker["status"] == "END"} == counts


def catch_up(connector):
    """Has the pipeline of an `InMemory` connector's last run go on, as a process that stays up does."""
    pipeline = connector.pipeline
    while pipeline.poll():
        while pipeline.step():
            pass
