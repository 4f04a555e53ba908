"""A connector that follows a LanceDB folder, with `examples/to_sqlite.py` behind it."""

import json
import sqlite3
import sys
from contextlib import closing

from tests.faults.folder_checker import check_whole_commits, holds_one_row_of_each_key, judge_folder
from tests.faults.folders import BusyFolder, LiveFolder
from tests.faults.rig import PATIENCE, TRANSACTION_EVENTS, TRANSACTION_SECONDS, Rig
from tests.support.graphs import CHECKOUT
from tests.support.processes import Server


class FolderRig(Rig):
    sabotage, writers, gaps = "small_batches", LiveFolder, False

    def __enter__(self):
        super().__enter__()
        self.settings["source.key"] = ["id"]
        self._database = self.folder / "mirror.db"
        command = [sys.executable, CHECKOUT / "examples/to_sqlite.py", self.cluster.brokers, self.name]
        self._mirror = self.enter_context(Server([*command, self._database], self.folder / "mirror.log"))
        return self

    def make_source(self):
        if self.s3:
            return self.writers(self.s3.uri(f"{self.name}/db"), self._seed, self.s3.writer.storage_options)
        return self.writers(str(self.folder / "db"), self._seed)

    def upload(self):
        """The writers write there themselves."""
        return self.source.path

    def caught_up(self):
        checkpoint = self.source.idle and self.checkpoint()
        if not checkpoint or checkpoint["open"]:
            return False
        lines, streams = self.trunk_lines(checkpoint["lines"]), checkpoint["streams"].values()
        return (
            {name: int(line["commit"]["id"]) for name, line in lines.items()} == self.source.heads
            and not any(line["recheck"] for line in lines.values())
            and all(stream["phase"] == "live" and not stream.get("incremental") for stream in streams)
        )

    def trunk_lines(self, lines):
        return lines

    def judge(self):
        self.catch_up()
        events = self.judge_topics(self.read())
        verify = self.fork("verify")
        assert verify.wait(PATIENCE) == 0, verify.output()
        self._mirror.wait_until(self._is_mirrored, "SQLite held the tables", PATIENCE)
        return len(events)

    def judge_topics(self, topics):
        data = {
            name.removeprefix("table."): some for name, some in topics.items() if name.startswith("table.")
        }
        markers = [record.json() for record in topics["transaction"]]
        events = judge_folder(data, markers, self.source.history, self.source.heads, gaps=self.gaps)
        if not self.gaps:  # A cleanup ends a commit early, so a large one can look small.
            check_whole_commits(events, topics["checkpoint"], TRANSACTION_EVENTS, TRANSACTION_SECONDS * 250)
        return events

    def _is_mirrored(self):
        held = {name: {} for name in self.source.heads}
        with closing(sqlite3.connect(self._database)) as db:
            if db.execute("SELECT 1 FROM sqlite_master WHERE name = 'entities'").fetchone():
                for stream, key, image in db.execute("SELECT * FROM entities"):
                    held[stream.removeprefix("table.")][json.loads(key)["id"]] = json.loads(image)
        return all(
            holds_one_row_of_each_key(held[name], self.source.history[name, head])
            for name, head in self.source.heads.items()
        )


class BusyFolderRig(FolderRig):
    """The connector exits if it needs an operator, and that fails the round."""

    writers, gaps = BusyFolder, True

    def __enter__(self):
        super().__enter__()
        self.settings |= {"on_gap": "diff", "on_duplicate_key": "keep_one"}
        return self
