"""What the demo needs: the bundled graph, a way to play it, and an in-process broker."""

from __future__ import annotations

import filecmp
import logging
import shutil
import tarfile
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from importlib.resources import files
from pathlib import Path

import orjson
from confluent_kafka import Producer

from ..sinks.kafka.clients import TIMEOUT
from ..sinks.kafka.topics import Topics
from ..state.checkpoint import Topic


def unpack(folder: Path) -> tuple[Path, dict[int, str]]:
    """The graph's path, and what was done at each manifest version."""
    _extract("basics.tar.xz", folder)
    steps = [orjson.loads(line) for line in (folder / "basics/expected/main.jsonl").read_bytes().splitlines()]
    graph = (folder / "basics/graph.omni").rename(folder / "crm.omni")
    return graph, {step["commit"]["manifest_version"]: step["step"] for step in steps}


def _extract(name: str, folder: Path) -> None:
    with (
        files("omnifeed.connector.ops").joinpath(name).open("rb") as file,
        tarfile.open(fileobj=file) as archive,
    ):
        archive.extraction_filter = getattr(tarfile, "data_filter", None)  # From Python 3.11.4.
        archive.extractall(folder)


class Stages:
    """A graph that agents write on, and copies of it from later on. `graph` can be brought up to any of those."""

    def __init__(self, folder: Path) -> None:
        _extract("agents.tar.xz", folder)
        self._stages, self.graph = folder / "agents-1/stages", folder / "agents.omni"
        self.go_to(0)

    def go_to(self, stage: int) -> None:
        later = self._stages / f"{stage}/graph.omni"
        for path in list(self.graph.rglob("*")):
            if path.is_file() and not (later / path.relative_to(self.graph)).exists():
                path.unlink()
        shutil.copytree(later, self.graph, copy_function=_copy_if_changed, dirs_exist_ok=True)


def _copy_if_changed(source: str, target: str) -> None:
    """A manifest that is written again would look like that of another graph."""
    if not (Path(target).exists() and filecmp.cmp(source, target, shallow=False)):
        shutil.copyfile(source, target)


class Player:
    """Takes a copy of a graph back to its first commit, then publishes main's manifest versions again."""

    def __init__(self, graph: Path) -> None:
        graph = Path(graph)
        self._versions, self._held = graph / "__manifest/_versions", graph.with_suffix(".held")
        self._held.mkdir()
        (self._versions / "latest_version_hint.json").unlink(missing_ok=True)
        # The names count down, so the greatest is version 1.
        self.waiting = sorted((path.name for path in self._versions.glob("*.manifest")), reverse=True)[1:]
        for name in self.waiting:
            (self._versions / name).rename(self._held / name)
        self.version = 1

    def step(self) -> bool:
        """Publishes one manifest version. False if there is none left."""
        if not self.waiting:
            return False
        name = self.waiting.pop(0)
        (self._held / name).rename(self._versions / name)
        self.version += 1
        return True

    def play(self, until: int | None = None) -> None:
        """Publishes up to manifest version `until`, or everything."""
        while (until is None or self.version < until) and self.step():
            pass


@contextmanager
def in_process_broker() -> Iterator[str]:
    """librdkafka's mock cluster. It speaks Kafka's protocol on loopback, but does not fence, and retains few records."""
    host = Producer({"test.mock.num.brokers": 1, "logger": logging.getLogger("omnifeed.librdkafka")})
    (broker,) = host.list_topics(timeout=TIMEOUT).brokers.values()
    yield f"{broker.host}:{broker.port}"
    del host


class MockTopics(Topics):
    """The mock cluster has no controller or topic settings, and makes a topic when it is asked about one."""

    def create(self, wanted: Mapping[str, object], *, dry_run: bool = False) -> Collection[str]:
        asker = self.clients.producer({}, {"allow.auto.create.topics": True})
        for name in wanted:
            asker.list_topics(name, timeout=TIMEOUT)
        return list(wanted)

    def describe(self, names: Sequence[str]) -> Callable[[], dict[str, Topic]]:
        known = self.admin.list_topics(timeout=TIMEOUT).topics
        return lambda: {
            name: Topic(name, None, len(known[name].partitions)) for name in names if name in known
        }

    def configs(self, names: Sequence[str]) -> dict[str, dict[str, str]]:
        return {}

    def check_own(self, topics: object) -> None:
        """Skips the check: the connector writes its own topics on partition 0, however many partitions they have."""
