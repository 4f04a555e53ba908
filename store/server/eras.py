"""Which columns a type had at a commit, given that the server tells only the current schema.

The feed refuses every commit that changes a table's columns. So between two refusals, an era, the
columns stand still, and the served schema is true of the last era. In an earlier one, the images
give the names of the properties, and the schemas on either side give their types.
"""

from __future__ import annotations

import contextlib
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from ..errors import Unreachable
from ..model import Commit, Kind
from .changes import Block, Feed, Refusal, Why
from .history import History
from .http import Client, Failed
from .replies import Label, nonsense, parse_schema_reply, parse_tables
from .schema import parse_schema
from .shapes import Basis, Shape, by_name

#: Release 0.10 serves the old schema until it is restarted, which follows soon on `cluster apply`.
RESTART_SECONDS = 300
_LOOKS = 4

_Reading = tuple[str, dict[tuple[Kind, str], str]]


@dataclass(frozen=True)
class Served:
    """The server's schema, and a commit at which it held."""

    at: str
    shapes: Mapping[str, Shape]


@dataclass(frozen=True)
class _Survey:
    """What lies between the commits at the places in `answers` and the schema served `at` a commit."""

    at: str
    answers: range
    refusals: list[tuple[int, Commit, Refusal]]


class Eras:
    def __init__(self, client: Client, history: History) -> None:
        self._client, self._history = client, history
        self._reading: _Reading | None = None
        self.served: Served | None = None
        self._verdicts: dict[str, Refusal | None] = {}
        self._survey: _Survey | None = None
        self._seen: tuple[str, int, dict[Label, frozenset[str]]] | None = None

    def observe(self) -> Served:
        """The schema now. It held at the head if it reads the same before and after a look at the head."""
        for _ in range(_LOOKS):
            before = self._reading or self._read()
            head = self._history.head()
            self._reading = self._read()
            if self._reading == before and (shapes := _join(*before)) is not None:
                self.served = Served(head.id, shapes)
                return self.served
        raise Unreachable(
            f"The schema that {self._client.root} serves does not match its tables. Try again; if the "
            "schema was changed behind the server's back, restart the server."
        )

    def since(self, commit: Commit) -> Served:
        """The schema at this commit or a later one."""
        served, history = self.served, self._history
        if served and history.has(served.at) and history.place(served.at) >= history.place(commit.id):
            return served
        return self.observe()

    def await_schema(self, commit: Commit) -> None:
        """For a schema change that the served schema does not show. Raises while it may yet do so."""
        if time.time() - commit.created_at / 1e6 < RESTART_SECONDS:
            self.served = None
            raise Unreachable(
                f"Commit {commit.id} changes the schema, but {self._client.root} still serves the old one. "
                "Restart the server."
            )

    def shape(self, commit: Commit, type_id: str, old: Shape | None) -> Shape:
        """The type's columns in this commit's era. `old` is what they were at the commit before."""
        served = self.since(commit)
        new = served.shapes.get(type_id)
        ahead = self._ahead(commit, served)
        if new and not ahead:
            return new
        seen = self._images(commit, ahead[0][0].parent_id if ahead else served.at)
        return infer(old, new, seen, [refusal for _, refusal in ahead])

    def _read(self) -> _Reading:
        return parse_schema_reply(self._client.get("schema")), parse_tables(self._history.get("snapshot"))

    def _ahead(self, commit: Commit, served: Served) -> list[tuple[Commit, Refusal]]:
        """The refusals after this commit, up to the served schema or to the first that hides a commit."""
        start, survey = self._history.place(commit.id), self._survey
        if not survey or survey.at != served.at or start not in survey.answers:
            survey = self._survey = self._look_ahead(
                start, self._history.between(commit.id, served.at), served
            )
        return [(later, refusal) for place, later, refusal in survey.refusals if place > start]

    def _look_ahead(self, start: int, commits: list[Commit], served: Served) -> _Survey:
        # The server looks for a changed schema before it filters, and nothing passes this filter.
        node = next((s.name for s in served.shapes.values() if s.kind is Kind.NODE), None)
        feed = Feed(self._client, self._history, {"kind": "edge", "type": node} if node else {}, keep=False)
        alone = sum(commit.id not in self._verdicts for commit in commits) == 1
        refusals: list[tuple[int, Commit, Refusal]] = []
        for place, commit in enumerate(commits, start + 1):
            if commit.id not in self._verdicts:
                block = feed.block(commit, alone)
                self._verdicts[commit.id] = block if isinstance(block, Refusal) else None
            if refusal := self._verdicts[commit.id]:
                refusals.append((place, commit, refusal))
                if refusal.why is not Why.SCHEMA:
                    return _Survey(served.at, range(start, place), refusals)
        return _Survey(served.at, range(start, start + len(commits) + 1), refusals)

    def _images(self, commit: Commit, last: str | None) -> Mapping[Label, frozenset[str]]:
        """The properties in the images of this commit's era, from this commit to `last`."""
        start, end = self._history.place(commit.id), last or commit.id
        if not self._seen or self._seen[0] != end:
            self._seen = end, self._history.place(end) + 1, {}
        _, known_from, seen = self._seen
        if start < known_from:
            commits = [commit, *self._history.between(commit.id, end)][: known_from - start]
            feed = Feed(self._client, self._history, keep=False)
            for each in commits:
                with contextlib.suppress(Failed):  # It will fail again in its turn.
                    if each.parent_id and isinstance(block := feed.block(each, len(commits) == 1), Block):
                        seen.update(block.touched)
            self._seen = end, start, seen
        return seen


def infer(
    old: Shape | None, new: Shape | None, seen: Mapping[Label, frozenset[str]], ahead: Sequence[Refusal]
) -> Shape:
    """A type's columns in an era that lies between those of `old` and of `new`. One may be unknown."""
    shape = old or new
    if shape is None:
        raise nonsense("a type is in none of its schemas")
    called = [shape.name, *([new.name, new.formerly] if new else [])]
    if shape.public_id:
        found = {names for label, names in seen.items() if label.id == shape.public_id}
    else:
        found = {names for label, names in seen.items() if label.kind is shape.kind and label.name in called}
    known = {}
    # A property takes another type only by being dropped and added again, in two refused commits.
    blamed = [r for r in ahead if r.type_name in called or not r.type_name]
    if new and len(blamed) < 2 and all(refusal.why is Why.SCHEMA for refusal in ahead):
        known |= {p.name: p for p in new.properties}
        known |= {
            p.formerly: replace(p, name=p.formerly, id=p.formerly) for p in new.properties if p.formerly
        }
    if old and old.basis is not Basis.GUESS:
        known |= {p.name: p for p in old.properties}
    if len(found) == 1 and (names := found.pop()) <= known.keys():
        return replace(shape, properties=by_name(known[name] for name in names), basis=Basis.IMAGES)
    return replace(shape, basis=Basis.GUESS)


def _join(text: str, ids: Mapping[tuple[Kind, str], str]) -> dict[str, Shape] | None:
    """None if the text and the tables are of different moments."""
    declared = parse_schema(text)
    if {(shape.kind, shape.name) for shape in declared} != ids.keys():
        return None
    shapes: dict[str, Shape] = {}
    for shape in declared:
        src, dst = (ids.get((Kind.NODE, end)) for end in shape.ends or ("", ""))
        id = ids[shape.kind, shape.name]
        shapes[id] = replace(shape, id=id, ends=(src, dst) if src and dst else None)
    return shapes
