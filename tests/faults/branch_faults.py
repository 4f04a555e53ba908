"""A folder whose tables have Lance branches that come and go, while the connector is killed."""

import json
from bisect import bisect
from dataclasses import replace

import lance
import pyarrow as pa

from tests.faults.checker import require
from tests.faults.folder_rig import FolderRig
from tests.faults.process_faults import IN_COMMIT, LARGE, kill_inside
from tests.support.branches import branch_events, check_markers, replayed
from tests.support.topics import Published

_NAMES = ("agent/1", "agent/2", "review")


class BranchRig(FolderRig):
    """`branches` has each live one's dataset and the rows at its fork, by table and name."""

    def __enter__(self):
        super().__enter__()
        self.settings["source.branches"] = ["*"]
        self.branches, self._next_id = {}, 10_000
        return self

    def renew_a_branch(self):
        """Deletes it if it is there, makes it again, and writes a large commit and a small one."""
        self.source.finish()
        table, name = self.random.choice(sorted(self.source.heads)[:2]), self.random.choice(_NAMES)
        main = lance.dataset(f"{self.source.path}/{table}.lance")
        if (table, name) in self.branches:
            main.branches.delete(name)
        ids = range(self._next_id, self._next_id + LARGE)
        self._next_id = ids.stop
        rows = pa.Table.from_pylist([{"id": id, "n": 0, "note": name} for id in ids], main.schema)
        branch = lance.write_dataset(rows, main.create_branch(name), mode="append")
        branch.delete(f"id = {ids.start}")
        self.branches[table, name] = branch, _by_id(table, main)

    def trunk_lines(self, lines):
        return {name: line for name, line in lines.items() if not name.startswith("/")}

    def caught_up(self):
        if not super().caught_up():
            return False
        lines = self.checkpoint()["lines"]
        at = {
            name: line["commit"]["created_at"] // 1000 for name, line in lines.items() if name.startswith("/")
        }
        heads = {
            f"/table={table}/branch={name.replace('/', '%2F')}": _made_at(branch)
            for (table, name), (branch, _) in self.branches.items()
        }
        return at.keys() == heads.keys() and all(abs(at[name] - heads[name]) <= 1 for name in at)

    def judge_topics(self, topics):
        published = Published.__new__(Published)
        published.topics = topics
        check_markers(published)
        lives = {(life["table"], life["branch"]): life for life in published.values("branches")}
        alive = {place for place, life in lives.items() if life["event"] == "created"}
        require(alive == self.branches.keys(), "complete", f"the topics say that {alive} are there")
        for (table, name), (branch, at_fork) in self.branches.items():
            own = f":{lives[table, name]['seq']}"
            events = [
                event for event in branch_events(published, name) if event["transaction"]["id"].endswith(own)
            ]
            require(replayed(at_fork, events) == _by_id(table, branch), "complete", f"{table}@{name} differs")
        checkpoints = [record for record in topics["checkpoint"] if not record.key.startswith(b"position:/")]
        return super().judge_topics(topics | _renumbered(published) | {"checkpoint": checkpoints})


def _renumbered(published):
    """The tables' topics as if there were no branches, whose events take their `seq` from the same count."""
    taken = [event["source"]["seq"] for event in branch_events(published)]

    def without_those(record):
        if event := record.json():
            event["source"]["seq"] -= bisect(taken, event["source"]["seq"])
        return replace(record, value=event and json.dumps(event).encode())

    tables = (name for name in published.topics if name.startswith("table."))
    return {name: list(map(without_those, published.topics[name])) for name in tables}


def _by_id(table, dataset):
    return {(table, row["id"]): row for row in dataset.to_table().to_pylist()}


def _made_at(dataset):
    return int(dataset.versions()[-1]["timestamp"].timestamp() * 1000)


def kill_in_a_branchs_commit(rig):
    rig.catch_up()
    return kill_inside(rig, IN_COMMIT, rig.renew_a_branch, times=2)


def branches_come_and_go(rig):
    """So quickly that some are deleted while they are read, and some are never seen."""
    rig.start()
    for _ in range(6):
        rig.renew_a_branch()
        rig.source.write()
    rig.catch_up()
