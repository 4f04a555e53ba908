"""Carries the types of a graph from one commit to the next, by what the feed says of that commit.

The feed shows a change of columns as a refusal, but a type that is added, renamed or dropped empty only
as a commit with no changes. Such a change is made here at its first sign in an image, and at the latest
at the commit where the served schema was read. Whatever cannot be told for certain raises `NotServed`
for its type, so that the type is reconciled rather than guessed at.
"""

from __future__ import annotations

import logging
import weakref
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial
from typing import assert_never

from ..errors import Gap, NotServed
from ..model import Commit
from .changes import Block, Refusal, Why
from .eras import Eras, Served
from .replies import Label
from .shapes import Basis, Property, Shape

log = logging.getLogger(__name__)

_WAY_ON = "Start from a snapshot or a later commit, or read the graph's files."


@dataclass(eq=False)
class Scene:
    """The types at one commit.

    `states` holds the last commit that may have changed each, or None while it is known to be empty.
    `labels` (which of the block's changes are whose) and `refusals` are of this commit alone, and are
    known only in a scene made from that of its `parent`. One that is `assumed` came from no bookmark.
    """

    shapes: dict[str, Shape]
    states: dict[str, str | None]
    parent: weakref.ref[Scene] | None = None
    assumed: bool = False
    labels: dict[str, Label] = field(default_factory=dict)
    refusals: dict[str, Callable[[], Gap]] = field(default_factory=dict)

    def child(self) -> Scene:
        return Scene(dict(self.shapes), dict(self.states), weakref.ref(self))

    def follows(self, scene: Scene) -> bool:
        return self.parent is not None and self.parent() is scene


def first_scene(commit: Commit, saved: dict[str, Shape] | None, eras: Eras) -> Scene:
    """The scene of a commit whose parent's is not at hand."""
    shapes = (
        {id: eras.shape(commit, id, None) for id in eras.since(commit).shapes} if saved is None else saved
    )
    return Scene(
        shapes, dict.fromkeys(shapes, commit.id if commit.parent_id else None), assumed=saved is None
    )


def refused(commit: Commit, refusal: Refusal) -> Gap:
    match refusal.why:
        case Why.GAP:
            return Gap(f"The server can no longer give commit {commit.id}: a cleanup has removed its data.")
        case Why.SCHEMA:
            return NotServed(f"The server gives no changes for the schema change {commit.id}. {_WAY_ON}")
        case Why.CLOSED:
            return NotServed(f"The server's feed cannot pass the schema change before {commit.id}. {_WAY_ON}")
        case _:
            assert_never(refusal.why)


def untold(commit: Commit, name: str) -> NotServed:
    return NotServed(
        f"The schema has changed, and the server does not tell what {name} looked like at commit "
        f"{commit.id}. {_WAY_ON}"
    )


class Step:
    """Changes `scene` into the scene of `commit`."""

    def __init__(self, scene: Scene, commit: Commit, eras: Eras) -> None:
        self.scene, self._commit, self._eras = scene, commit, eras

    def take(self, block: Block | Refusal) -> None:
        if isinstance(block, Block):
            for label, names in block.touched.items():
                self._touch(label, names)
            if not block.touched:
                self._eras.since(self._commit)  # Only a commit without changes can change the schema.
        elif block.why is Why.SCHEMA:
            self._cross(block)
        else:
            self._refuse_all(block)

    def settle(self, served: Served) -> None:
        """Takes on the served schema, which holds at this commit."""
        self._take_types(served)
        for id, new in served.shapes.items():
            self._reshape(id, new)

    def _touch(self, label: Label, names: frozenset[str]) -> None:
        scene = self.scene
        shape = self._identify(label)
        if shape is None:
            self._lose_track(label)
            return
        if (shape.name, shape.public_id) != (label.name, label.id):
            self._put(replace(shape, name=label.name, public_id=label.id))
        if shape.basis is Basis.GUESS or shape.names != names:
            self._reshape(shape.id, self._eras.shape(self._commit, shape.id, scene.shapes[shape.id]))
        shape = scene.shapes[shape.id]
        scene.states[shape.id], scene.labels[shape.id] = self._commit.id, label
        if shape.basis is Basis.GUESS or shape.names != names:
            self._refuse(shape.id)

    def _identify(self, label: Label) -> Shape | None:
        """The type that the server calls `label`, which may be new or newly named."""
        known = self.scene.shapes
        same = next((s for s in known.values() if s.public_id == label.id), None)
        if same and same.name == label.name:
            return same
        served = self._eras.since(self._commit).shapes
        here, there = _called(known, label), _called(served, label)
        if same:
            return same if here is None and (there is None or there.id == same.id) else None
        if here:
            return here if here.public_id is None and (there is None or there.id == here.id) else None
        there = there or next(
            (s for s in served.values() if (s.kind, s.formerly) == (label.kind, label.name)), None
        )
        if there is None:
            return None
        if there.id in known:
            return known[there.id] if known[there.id].public_id is None else None
        self.scene.states[there.id] = None
        return self._eras.shape(self._commit, there.id, None)

    def _lose_track(self, label: Label) -> None:
        """The changes are of a type that has since been dropped, or of one that cannot be told."""
        _warn_once(label)
        self._take_types(self._eras.since(self._commit))
        for id, shape in self.scene.shapes.items():
            if shape.kind is label.kind and (shape.public_id in (None, label.id) or shape.name == label.name):
                self._put(replace(shape, public_id=None, basis=Basis.GUESS))
                self._refuse(id)

    def _cross(self, refusal: Refusal) -> None:
        """A commit that changes columns changes no row, except by dropping a type."""
        scene, served = self.scene, self._eras.since(self._commit)
        explained = unmoved = False
        for id, old in list(scene.shapes.items()):
            now = served.shapes.get(id)
            blamed = refusal.type_name in (old.name, now and now.name)
            new = self._eras.shape(self._commit, id, old)
            if now is None and blamed and new.basis is Basis.GUESS:
                del scene.shapes[id], scene.states[id]
                explained = True
                continue
            if now and blamed and new.basis is Basis.GUESS:
                new = replace(now, basis=Basis.GUESS)  # So that `on_schema_change` sees it in time.
            held_rows = scene.states[id] is not None
            self._reshape(id, new)
            changed = scene.shapes[id].properties != old.properties
            unmoved |= blamed and not changed and old.basis is new.basis is Basis.SCHEMA
            explained |= blamed and (changed or new.basis is Basis.GUESS)
            if held_rows and (old.basis is Basis.GUESS or (blamed and not changed)):
                self._refuse(id)
        if not explained:
            if unmoved:
                self._eras.await_schema(self._commit)
            self._refuse_all(refusal)

    def _refuse_all(self, refusal: Refusal) -> None:
        """The commit may have done anything: added a type and filled it, too."""
        self._take_types(self._eras.since(self._commit))
        for id, shape in self.scene.shapes.items():
            self._put(replace(shape, basis=Basis.GUESS))
            self.scene.states[id] = self._commit.id
            self.scene.refusals[id] = partial(refused, self._commit, refusal)

    def _take_types(self, served: Served) -> None:
        """Adds, renames and drops types. A new one is empty, or its changes would have been seen."""
        scene = self.scene
        for id in scene.shapes.keys() - served.shapes.keys():
            del scene.shapes[id], scene.states[id]
        for id, new in served.shapes.items():
            if old := scene.shapes.get(id):
                self._put(replace(old, name=new.name, ends=new.ends))
            else:
                scene.states[id] = None
                self._put(new if served.at == self._commit.id else replace(new, basis=Basis.GUESS))

    def _reshape(self, id: str, new: Shape) -> None:
        old = self.scene.shapes[id]
        properties, plain = continued(old.properties, new.properties)
        self._put(replace(old, properties=properties, basis=new.basis))
        if not plain and self.scene.states[id] is not None:
            self._refuse(id)

    def _put(self, shape: Shape) -> None:
        old = self.scene.shapes.get(shape.id)
        if old != shape:
            self.scene.shapes[shape.id] = shape
            if old and old.properties != shape.properties and self.scene.states[shape.id] is not None:
                self.scene.states[shape.id] = self._commit.id

    def _refuse(self, id: str) -> None:
        self.scene.states[id] = self._commit.id
        self.scene.refusals.setdefault(id, partial(untold, self._commit, self.scene.shapes[id].name))


def continued(old: tuple[Property, ...], new: tuple[Property, ...]) -> tuple[tuple[Property, ...], bool]:
    """`new` with the ids of the properties that it continues, and whether that is beyond doubt.

    It is not where one property goes and another comes, which may be a rename that the schema's text no
    longer mentions; nor where a name stays and its type or its origin does not.
    """
    left = {p.name: p for p in old}
    taken, names = {p.id for p in old}, {p.name for p in new}
    properties: list[Property] = []
    gained = doubt = False
    for p in new:
        before = left.pop(p.name, None)
        if before is None and p.formerly and p.formerly not in names:
            before = left.pop(p.formerly, None)
        doubt |= before is None and p.formerly in names
        id = before.id if before else p.name
        if before is None:
            gained = True
            while id in taken:
                id += "'"
        elif before.type != p.type:
            doubt = True
        properties.append(replace(p, id=id))
    return tuple(properties), not (doubt or (gained and left))


@lru_cache(maxsize=1024)
def _warn_once(label: Label) -> None:
    log.warning(
        "The feed has changes of a type called %r, which has since been dropped or renamed. They are not "
        "published; each type that it may now be is reconciled instead.",
        label.name,
    )


def _called(shapes: Mapping[str, Shape], label: Label) -> Shape | None:
    return next((s for s in shapes.values() if (s.kind, s.name) == (label.kind, label.name)), None)
