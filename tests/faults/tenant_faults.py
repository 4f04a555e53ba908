"""A connector that follows many sources, and what befalls single ones. Each table of a `LiveFolder` is a source."""

from contextlib import contextmanager
from pathlib import Path

from tests.faults.folder_checker import judge_folder
from tests.faults.folders import LiveFolder
from tests.faults.process_faults import LARGE, kill_inside
from tests.faults.rig import PATIENCE, Rig

# Among many sources, a transaction's id starts with the name of its source.
IN_SNAPSHOT = rb'"open":\{"id":"\w+:snapshot:'


class TenantRig(Rig):
    sabotage = "small_batches"

    def __enter__(self):
        super().__enter__()
        self.settings |= {"source.uri": f"{self.source.path}/*", "source.key": ["id"]}
        return self

    def make_source(self):
        return LiveFolder(str(self.folder / "tenants"), self._seed)

    def behind(self):
        """The sources that are not wholly published. None while that cannot be told."""
        checkpoint = self.source.idle and self.checkpoint()
        if not checkpoint or checkpoint["open"]:
            return None
        if any(stream["phase"] != "live" for stream in checkpoint["streams"].values()):
            return None
        at = {
            name.removeprefix("/source="): int(line["commit"]["id"])
            for name, line in checkpoint["lines"].items()
        }
        return {name for name, head in self.source.heads.items() if at.get(name) != head}

    def caught_up(self):
        return self.behind() == set()

    def judge(self):
        self.catch_up()
        topics = self.read()
        data = {name: topics[f"{name}.table.{name}"] for name in self.source.heads}
        markers = [record.json() for record in topics["transaction"]]
        events = judge_folder(data, markers, self.source.history, self.source.heads)
        _run(self, "verify")
        return len(events)


def kill_in_a_new_sources_snapshot(rig):
    rig.catch_up()
    return kill_inside(rig, IN_SNAPSHOT, lambda: rig.source.add_table(3 * LARGE), times=2)


def source_paused(rig):
    """Its commits wait, also across a kill, while the other sources go on."""
    rig.at_rest()
    source, name = rig.source, rig.random.choice(sorted(rig.source.heads))
    _run(rig, "pause", name)
    for _ in range(2):
        for each in sorted(source.heads):
            source.apply(each, _touch_every_row)
        rig.wait(lambda: rig.behind() == {name}, "only the others went on")
        rig.kill()
        rig.start()
    assert rig.behind() == {name}
    _run(rig, "resume", name)
    rig.catch_up()


def _run(rig, *command):
    child = rig.fork(*command)
    assert child.wait(PATIENCE) == 0, child.output()


def source_removed(rig):
    _held_alone(rig, _moved_away)


def source_damaged(rig):
    _held_alone(rig, _with_a_damaged_manifest)


def _held_alone(rig, harm):
    """The source has an unpublished commit when it is harmed. The others go on, and so does it once it is mended."""
    rig.catch_up()
    rig.kill()
    source, name = rig.source, rig.random.choice(sorted(rig.source.heads))
    source.apply(name, _touch_every_row)
    source.finish()
    with harm(Path(source.path, f"{name}.lance")):
        rig.start()
        for other in source.heads.keys() - {name}:
            source.apply(other, _touch_every_row)
        said = f"The source {name} has halted"
        rig.wait(lambda: said in rig.connector.output() and rig.behind() == {name}, "the others went on")
    rig.catch_up()


def _touch_every_row(table):
    table.update(values_sql={"n": "n + 1"})


@contextmanager
def _moved_away(table):
    away = table.rename(table.parents[1] / "away")
    yield
    away.rename(table)


@contextmanager
def _with_a_damaged_manifest(table):
    manifest = max((table / "_versions").glob("*.manifest"), key=lambda path: path.stat().st_mtime_ns)
    intact = manifest.read_bytes()
    manifest.write_bytes(intact[: len(intact) // 2])
    yield
    manifest.write_bytes(intact)
