"""A graph behind a server, as a source."""

from __future__ import annotations

import contextlib
import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import pyarrow as pa

from ..errors import NotServed, Unreachable
from ..model import MAIN, Commit, Kind, Pin, ServedTable, Snapshot, Source
from .baseline import Baseline
from .changes import PAGE_COMMITS, Block, Feed, Refusal, find_type_id
from .eras import Eras, Served
from .history import History
from .http import Client, Refused
from .replies import parse_history
from .scenes import Scene, Step, first_scene, refused, untold
from .shapes import Basis, Shape, restore
from .values import Misfit, batch_rows, to_table

#: A baseline is the whole graph on the scratch disk, so one that nobody has read for this long is let go.
BASELINE_SECONDS = 900.0
_BASELINE_ATTEMPTS = 3
_KEPT_SCENES = 256


@dataclass
class _Anchor:
    served: Served
    baseline: Baseline
    probed: bool = False


class Server(Source):
    route = "server"
    remote = True

    def __init__(
        self,
        root: str,
        name: str,
        branch: str = MAIN,
        *,
        token: str | None = None,
        ca_file: str | None = None,
        timeout: float = 30.0,
    ) -> None:
        self.name = name
        self._client = Client(root, token, ca_file, timeout)
        self._history = History(self._client, name, branch)
        self._client.opened = True
        self.identity = self._history.identity
        # The history has a lock of its own, so that a poll never waits for a download.
        self._lock = threading.RLock()
        self._eras = Eras(self._client, self._history)
        self._feed = Feed(self._client, self._history)
        self._scenes: OrderedDict[str, Scene] = OrderedDict()
        self._block: tuple[Commit, Block | Refusal] | None = None
        self._anchor: _Anchor | None = None
        self._saved: list[Any] = []

    def head(self) -> Commit:
        return self._history.head()

    def commits(self, after: Commit | None = None) -> Sequence[Commit]:
        anchor = self._anchor
        if anchor and time.monotonic() - anchor.baseline.used_at > BASELINE_SECONDS:
            self._anchor = None
        return self._history.commits(after)

    def branches(self) -> dict[str, Commit]:
        heads: dict[str, Commit] = {}
        for name in sorted(self._history.branch_names(), key=lambda name: (name != MAIN, name)):
            heads[name] = parse_history(self._client.get("commits", {"branch": name}))[-1]
        return heads

    def anchor(self) -> Commit:
        with self._lock:
            head, anchor = self.head(), self._anchor
            if anchor is None or anchor.served.at != head.id:
                anchor = self._anchor = None  # The old one's disk space is needed for the new.
                anchor = self._anchor = self._download()
            anchor.baseline.used_at = time.monotonic()
            return self._history.commit(anchor.served.at)

    def snapshot(self, commit: Commit) -> Snapshot:
        """Also writes the types into the commit's bookmark: the server will not tell them later."""
        with self._lock:
            scene, anchor = self._scene(commit), self._anchor
            baseline = None
            if anchor and self._history.place(commit.id) <= self._history.place(anchor.served.at):
                anchor.baseline.used_at = time.monotonic()  # The reader is on its way there.
            if anchor and anchor.served.at == commit.id:
                baseline = anchor.baseline
                Step(scene, commit, self._eras).settle(anchor.served)
                self._learn_type_ids(scene, anchor)
            shapes = sorted(scene.shapes.values(), key=lambda s: (s.kind is Kind.EDGE, s.public_id or s.id))
            pins = {shape.id: self._pin(commit, scene, shape, baseline) for shape in shapes}
            if (saved := [shape.saved for shape in shapes]) != self._saved:
                self._saved = saved
            if commit.bookmark is None:
                commit = replace(commit, bookmark={})
            assert commit.bookmark is not None
            commit.bookmark["types"] = self._saved
            return Snapshot(commit, pins)

    def _scene(self, commit: Commit) -> Scene:
        scene, parent = self._scenes.get(commit.id), self._scenes.get(commit.parent_id or "")
        if parent and not (scene and scene.derived):
            scene = parent.child()
            step = Step(scene, commit, self._eras)
            step.take(self._changes_of(commit))
            served = self._eras.served or self._eras.observe()
            if served.at == commit.id:
                step.settle(served)
        elif scene is None:
            saved = (commit.bookmark or {}).get("types")
            scene = first_scene(commit, None if saved is None else restore(saved), self._eras)
        self._scenes[commit.id] = scene
        self._scenes.move_to_end(commit.id)
        if len(self._scenes) > _KEPT_SCENES:
            self._scenes.popitem(last=False)
        return scene

    def _changes_of(self, commit: Commit) -> Block | Refusal:
        if self._block is None or self._block[0].id != commit.id:
            backwards = self._block is not None and commit.version < self._block[0].version
            self._block = None
            self._block = commit, self._feed.block(commit, alone=backwards)
        return self._block[1]

    def _download(self) -> _Anchor:
        """A baseline, and the schema at its commit: the one served both before and after it."""
        body = {} if self.identity.branch == MAIN else {"branch": self.identity.branch}
        for _ in range(_BASELINE_ATTEMPTS):
            shapes = self._eras.observe().shapes
            try:
                baseline = self._client.download("changes/baseline", body, partial(Baseline, shapes.values()))
            except Refused as error:
                raise self._history.explain(error) from None
            except Misfit:
                if self._eras.observe().shapes == shapes:
                    raise
                continue
            if self._eras.observe().shapes == shapes:
                self._feed.resume_from(baseline.end.commit, baseline.end.cursor)
                return _Anchor(Served(baseline.end.commit, shapes), baseline)
        raise Unreachable(
            f"The schema of {self.name} changed during every baseline. Try again when it rests."
        )

    def _learn_type_ids(self, scene: Scene, anchor: _Anchor) -> None:
        """A baseline does not give the engine's ids of its types, so they are looked for in the feed."""
        if anchor.probed:
            return
        anchor.probed = True
        recent = max(self._history.place(anchor.served.at) - PAGE_COMMITS, 0)
        starts = [self._history.at(place) for place in dict.fromkeys((recent, 0))]
        with contextlib.suppress(Unreachable):  # Rows are worth more than their type's id.
            for id, shape in scene.shapes.items():
                if shape.public_id is None and anchor.baseline.rows[id]:
                    found = next(filter(None, (find_type_id(self._history, shape, s) for s in starts)), None)
                    if all(other.public_id != found for other in scene.shapes.values()):
                        scene.shapes[id] = replace(shape, public_id=found)

    def _pin(self, commit: Commit, scene: Scene, shape: Shape, baseline: Baseline | None) -> Pin:
        state = scene.states[shape.id]
        rows = (baseline.rows[shape.id] or None) if baseline else None
        if baseline:
            scan = partial(baseline.scan, shape.id)
        else:
            scan = partial(_no_rows, shape, commit, known_empty=state is None)
        changes = partial(self._read_changes, commit, shape)
        return Pin(
            shape.type, (state, shape.properties), rows, partial(_Table, shape, commit, rows, changes, scan)
        )

    def _read_changes(self, commit: Commit, shape: Shape) -> Iterator[tuple[pa.Table, pa.Table]]:
        if commit.parent_id is None:
            return
        with self._lock:
            scene = self._scenes.get(commit.id)
            if scene is None or not scene.derived:
                self._scene(self._history.commit(commit.parent_id))
                scene = self._scene(commit)
            if refusal := scene.refusals.get(shape.id):
                raise refusal()
            if (label := scene.labels.get(shape.id)) is None:
                return
            block = self._changes_of(commit)
        if isinstance(block, Refusal):
            raise refused(commit, block)
        if block.touched.get(label) != shape.names:
            raise untold(commit, shape.name)
        most = batch_rows(shape)
        try:
            for page in block.read(label):
                for start in range(0, len(page), most):
                    before, after = zip(*page[start : start + most], strict=True)
                    yield to_table(shape, before), to_table(shape, after)
        except Misfit:
            if shape.basis is Basis.SCHEMA:
                raise
            raise untold(commit, shape.name) from None


class _Table(ServedTable):
    def __init__(
        self,
        shape: Shape,
        commit: Commit,
        rows: int | None,
        changes: Callable[[], Iterator[tuple[pa.Table, pa.Table]]],
        scan: Callable[[], Iterator[pa.Table]],
    ) -> None:
        self.type, self.columns, self.key, self.rows = shape.type, shape.columns, shape.columns[:1], rows
        self.label = f"{shape.name} at commit {commit.id}"
        self._changes, self._scan = changes, scan

    def changes(self) -> Iterator[tuple[pa.Table, pa.Table]]:
        return self._changes()

    def scan(self) -> Iterator[pa.Table]:
        return self._scan()


def _no_rows(shape: Shape, commit: Commit, known_empty: bool) -> Iterator[pa.Table]:
    if not known_empty:
        raise NotServed(
            f"A server gives whole tables only as they are now, so not {shape.name} at commit {commit.id}. "
            "Read the graph's files for that."
        )
    return iter(())
