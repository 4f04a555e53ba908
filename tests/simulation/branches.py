"""Branches that come and go: those of the engine's own recording, and Lance branches of a folder's tables."""

import random
import shutil
from contextlib import contextmanager

import lance
import pyarrow as pa

from tests.simulation.history import History
from tests.support.branches import Agents, branch_events, check_markers, outline, replayed, rows_of


def _published_only(published):
    """`Published.data` is what a test may have damaged."""
    published.topics |= published.data
    return published


class GraphBranches:
    """The acts are stages of `agents-1`. A scenario may begin an act early, so a short life can be missed."""

    def history(self, root, seed, *, short=False):
        agents, history = Agents(root / "written"), History(root, {})
        for stage in (2, 4) if short else (1, 3, 4, 5, 7):
            agents.go_to(stage)
            history.end_act(agents.graph)
        heads = agents.stages[agents.stage]["heads"]
        history.versions |= {branch: (agents.export(branch), agents.commit_ids(branch)) for branch in heads}
        return history

    @contextmanager
    def settings(self, history):
        yield {"source.branches": ["*"], "start": "beginning"}

    def check(self, published, history):
        check_markers(_published_only(published))
        for branch, (export, commits) in history.versions.items():
            assert rows_of(published, commits) == export, f"{branch} differs from its export"
        assert _alive(published) == history.versions.keys() - {"main"}
        assert (
            outline(published).count(("merged", "agent/80", "main"))
            + outline(published).count(("merged", "?", "main"))
            >= 1
        )


class TableBranches:
    """Each act writes on some branches, and deletes and makes others. Names are used again."""

    def history(self, root, seed, *, short=False):
        rng, history = random.Random(seed), History(root, {})
        main = lance.write_dataset(_rows(0), root / "written/a.lance")
        live, ids = {}, iter(range(1, 1000, 2))
        for act in range(2 if short else 4):
            for name in rng.sample(["x", "y/1"], 2):
                if name in live and act and rng.random() < 0.5:
                    main.branches.delete(name)
                    del live[name]
                branch, at_fork = live.get(name) or (main.create_branch(name), _by_id(main))
                branch = lance.write_dataset(_rows(next(ids) * 10), branch, mode="append")
                branch.delete(f"id = {rng.choice(list(_by_id(branch)))[1]}")
                live[name] = branch, at_fork
            main = lance.write_dataset(_rows(next(ids) * 10), main, mode="append")
            history.end_act(root / "written")
        history.versions |= {name: (at_fork, _by_id(branch)) for name, (branch, at_fork) in live.items()}
        history.versions["main"] = {}, _by_id(main)
        shutil.rmtree(root / "written")
        return history

    @contextmanager
    def settings(self, history):
        yield {"source.branches": ["*"], "source.key": ["id"]}

    def check(self, published, history):
        check_markers(_published_only(published))
        assert _alive(published) == history.versions.keys() - {"main"}
        created = {life["branch"]: life["seq"] for life in published.values("branches")}
        for name, (at_fork, at_head) in history.versions.items():
            events = published.events("table.a")
            if name != "main":  # A transaction's id ends in the `seq` of its branch's `created`.
                events = [
                    e
                    for e in branch_events(published, name)
                    if e["transaction"]["id"].endswith(f":{created[name]}")
                ]
            assert replayed(at_fork, events) == at_head, f"{name} differs from its table"


def _rows(first):
    return pa.table({"id": range(first, first + 4), "n": [first] * 4})


def _by_id(dataset):
    return {("a", row["id"]): row for row in dataset.to_table().to_pylist()}


def _alive(published):
    """Each branch must be created and deleted by turns."""
    alive = set()
    for event, branch, *_ in outline(published):
        if event != "merged":
            assert (branch in alive) == (event == "deleted"), f"{branch} is {event} twice"
            alive ^= {branch}
    return alive
