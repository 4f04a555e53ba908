"""`diff A...B`, `--view`, `--changed`, and the forks that `branches` shows."""

import random
from itertools import permutations

import lance
import pyarrow as pa
import pytest

from omnifeed.store import Commit, open_source
from omnifeed.store.graph.ancestry import Ancestry
from omnifeed.store.storage import Storage
from tests.support.branches import Agents, replayed
from tests.support.cli import omnifeed
from tests.support.later.graph import Rewritten

KEY = {"source.key": ["id"]}


def images(result):
    return [(event["source"]["table"], event["before"], event["after"]) for event in result.lines]


def append(dataset, **columns):
    return lance.write_dataset(pa.table(columns), dataset, mode="append")


@pytest.fixture
def agents(tmp_path):
    return Agents(tmp_path)


def test_a_branch_is_compared_with_its_fork_and_after_a_merge_with_what_was_merged(agents):
    at_fork = agents.export("main")
    agents.go_to(2)
    assert omnifeed("diff", agents.graph, "main", "idle").lines
    assert not omnifeed("diff", agents.graph, "main...idle").lines
    for range in ("main...agent/80", "...agent/80"):
        assert replayed(at_fork, omnifeed("diff", agents.graph, range).lines) == agents.export("agent/80")
    assert images(omnifeed("diff", agents.graph, "main..idle")) == images(
        omnifeed("diff", agents.graph, "main", "idle")
    )
    agents.go_to(3)
    assert not omnifeed("diff", agents.graph, "main...agent/80").lines
    agents.go_to(7)
    *_, merge = (commit for commit in open_source(agents.graph).commits() if commit.merged_parent_id)
    since_the_merge = images(omnifeed("diff", agents.graph, merge.merged_parent_id, "agent/39"))
    assert images(omnifeed("diff", agents.graph, "main...agent/39")) == since_the_merge != []


def best_common_ancestors(commits, one, other):
    def ancestors(id):
        found, waiting = set(), [id]
        while waiting:
            if (id := waiting.pop()) in commits and id not in found:
                found.add(id)
                waiting += [commits[id].parent_id, commits[id].merged_parent_id]
        return found

    common = ancestors(one) & ancestors(other)
    return common - {older for id in common for older in ancestors(id) - {id}}


@pytest.mark.parametrize("format", [None, 7, 14, 18])
def test_the_merge_base_of_every_two_branches(recorded, tmp_path, format):
    recording = recorded("branches")
    graph = Rewritten(recording, tmp_path / "later.omni", format).play().path if format else recording.graph
    source = open_source(graph)
    heads = source.branches()
    commits = {commit.id: commit for name in heads for commit in open_source(graph, branch=name).commits()}
    for one, other in permutations(heads.values(), 2):
        assert {source.divergence(one, other).base.id} == best_common_ancestors(commits, one.id, other.id)
    # `nested` reached main through team/a, and main was merged into `behind`.
    assert not omnifeed("diff", graph, "main...nested").lines
    own = [c for c in recording.changes("behind") if c["cause"] == recording.steps("behind")[-1]["cause"]]
    shown = omnifeed("diff", graph, "main...behind", "--format", "omnigraph").lines
    assert [(c["id"], c.get("after")) for c in shown] == [(c["id"], c.get("after")) for c in own] != []


@pytest.mark.parametrize("seed", range(5))
def test_the_merge_base_in_a_random_tangle_of_merges(tmp_path, monkeypatch, seed):
    rng, commits, heads = random.Random(seed), {"0": Commit("0", 0, 0)}, ["0"]
    for number in range(1, 60):
        if rng.random() < 0.15:
            heads.append(rng.choice(heads))
        at = rng.randrange(len(heads))
        merged = rng.choice(heads) if rng.random() < 0.4 else None
        commits[str(number)] = Commit(str(number), number, number, heads[at], merged)
        heads[at] = str(number)
    monkeypatch.setattr(Ancestry, "_history", lambda *_: list(commits.values()))
    for _ in range(40):
        one, other = rng.choices(list(commits.values()), k=2)
        base = Ancestry(Storage(str(tmp_path))).divergence(one, other).base
        assert base.id in best_common_ancestors(commits, one.id, other.id)


@pytest.fixture
def forked(tmp_path):
    """main has 1, 2 and 5. `dev` left it after 2 and has 3 and 6. `child` left that after 3, and has 4."""
    main = append(lance.write_dataset(pa.table({"id": [1]}), tmp_path / "t.lance"), id=[2])
    dev = append(main.create_branch("dev"), id=[3])
    append(dev.create_branch("child", ("dev", dev.version)), id=[4])
    main.create_branch("idle")
    append(dev, id=[6])
    return append(main, id=[5])


@pytest.mark.parametrize(
    ("range", "ids"),
    [
        ("main...dev", [3, 6]),
        ("main...child", [3, 4]),
        ("dev...child", [4]),
        ("child...dev", [6]),
        ("child...main", [5]),
        ("idle...child", [3, 4]),
        ("main...idle", []),
        ("1...child", [2, 3, 4]),
        ("child...1", []),
    ],
)
def test_lance_branches(forked, range, ids):
    shown = omnifeed("diff", forked.uri, range, settings=KEY)
    assert images(shown) == [("t", None, {"id": id}) for id in ids]


def test_a_lance_branch_is_compared_with_its_own_copy_of_a_version_that_was_cleaned_up(forked, tmp_path):
    (tmp_path / f"t.lance/_versions/{2**64 - 1 - 2}.manifest").unlink()
    assert [
        after["id"] for *_, after in images(omnifeed("diff", forked.uri, "main...dev", settings=KEY))
    ] == [3, 6]


@pytest.mark.parametrize("how", [[], ["--changed"]])
def test_a_masked_column_that_a_lance_branch_renames_is_not_shown(tmp_path, how):
    main = lance.write_dataset(pa.table({"id": [1], "email": ["secret1"]}), tmp_path / "t.lance")
    dev = append(main.create_branch("dev"), id=[2], email=["secret2"])
    append(main, id=[3], email=["secret3"])
    settings = KEY | {"select.mask": ["t.email"]}
    assert "secret" not in omnifeed("diff", main.uri, "main...dev", *how, settings=settings).stdout
    dev.alter_columns({"path": "email", "name": "contact"})
    result = omnifeed("diff", main.uri, "main...dev", *how, settings=settings, status=None)
    assert "secret" not in result.stdout + result.stderr


@pytest.mark.parametrize("range", ["main...dev", "dev...main"])
def test_a_masked_column_is_not_shown_under_the_name_that_it_had_at_the_fork(tmp_path, range):
    main = lance.write_dataset(pa.table({"id": [1], "email": ["secret1"]}), tmp_path / "t.lance")
    dev = append(main.create_branch("dev"), id=[2], email=["secret2"])
    dev.delete("id = 1")
    main.alter_columns({"path": "email", "name": "contact"})
    main.delete("id = 1")
    result = omnifeed("diff", main.uri, range, settings=KEY | {"select.mask": ["t.contact"]}, status=None)
    assert "secret" not in result.stdout + result.stderr


@pytest.mark.parametrize(
    "view",
    [{"path": ["WorksAt"]}, {"root": "Company", "include": {"people": {"path": ["~WorksAt"]}}}],
    ids=["path", "document"],
)
def test_a_branchs_effect_on_a_view(agents, view):
    agents.go_to(2)
    settings = {"views": {"v": view, "other": {"path": ["WorksAt"]}}}

    def rows(at):
        exported = omnifeed("export", agents.graph, "--view", "v", "--at", at, settings=settings)
        return [row["data"] for row in exported.lines]

    before, after = rows("idle"), rows("agent/80")
    shown = images(omnifeed("diff", agents.graph, "main...agent/80", "--view", "v", settings=settings))
    assert {table for table, *_ in shown} == {"v"}
    for side, (had, lacks) in enumerate([(before, after), (after, before)], 1):
        assert sorted((e[side] for e in shown if e[side]), key=str) == sorted(
            (r for r in had if r not in lacks), key=str
        )


def test_changed_shows_old_and_new_and_no_control_character(tmp_path):
    old = {
        "id": ["a\x1b[2J", "b", "c"],
        "n\x07": [1, 2, 3],
        "text": ["x", "." * 999 + "old", None],
        "pin": ["s1"] * 3,
    }
    new = {
        "id": ["a\x1b[2J", "b", "d"],
        "n\x07": [1, 2, 4],
        "text": ["\x9b\n\u202eé", "." * 999 + "new", None],
        "pin": ["s2"] * 3,
    }
    table = lance.write_dataset(pa.table(old), tmp_path / "t.lance")
    lance.write_dataset(pa.table(new), table.uri, mode="overwrite")
    settings = KEY | {"select.exclude_properties": ["t.pin"], "format": "upsert"}
    assert omnifeed("diff", table.uri, 1, 2, "--changed", settings=settings).stdout.split("\n") == [
        "1 -> 2",
        r"~ t a\x1b[2J",
        r'    text: "x" -> "\x9b\n\u202eé"',
        "~ t b",
        f'    text: ...{"." * 40}old" (1,004 characters) -> ...{"." * 40}new" (1,004 characters)',
        "- t c",
        r"    n\x07: 3",
        "+ t d",
        r"    n\x07: 4",
        "",
    ]


def test_changed_names_the_actors(agents):
    agents.go_to(3)
    heading, *_ = omnifeed("diff", agents.graph, "main...review", "--changed").stdout.splitlines()
    assert heading.endswith(f" -> {agents.stages[3]['heads']['review']} by agent-39, review")
    history = ["get", agents.graph, "Person", "new-p16", "--history", "--branch", "agent/80"]
    (event,) = omnifeed(*history).lines
    heading, *lines = omnifeed(
        *history, "--changed", settings={"select.mask": ["Person.name"]}
    ).stdout.splitlines()
    assert heading == f"{event['source']['commit_id']} at 2026-12-31T10:58:08.875Z by agent-80"
    assert lines[:2] == ["+ Person new-p16", '    handle: "new-p16"']
    assert '"New"' not in "".join(lines)


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("diff main", "Write FROM TO, or A...B"),
        ("diff main...idle...main", "Write FROM TO, or A...B"),
        ("diff main...nope", "no commit or branch 'nope'"),
        ("diff main...main --view nope", "no view 'nope'"),
        ("get Person p1 --changed", "Add --history"),
    ],
)
def test_mistakes(agents, command, message):
    name, *arguments = command.split()
    assert message in omnifeed(name, agents.graph, *arguments, status=2).messages


def forks(source):
    return {
        b["branch"]: (b["parent"], b["fork"], b["ahead"])
        for b in omnifeed("branches", source, "--json").lines
    }


def test_branches_shows_forks(recorded, forked):
    recording = recorded("branches")
    expected = {"main": (None, None, None)}
    for branch in set(recording.branches()) - {"main"}:
        causes = [step["cause"] for step in recording.steps(branch)]
        *_, fork = inherited = [cause for cause in causes if cause["authored_branch"] != branch]
        expected[branch] = fork["authored_branch"], fork["graph_commit_id"], len(causes) - len(inherited)
    assert forks(recording.graph) == expected
    assert forks(forked.uri) == {
        "main": (None, None, None),
        "dev": ("main", "2", 2),
        "child": ("dev", "3", 1),
        "idle": ("main", "2", 0),
    }
    heading, _, child, *_ = map(str.split, omnifeed("branches", forked.uri).stdout.splitlines())
    assert (heading[3:], child[3:]) == (["PARENT", "FORK", "AHEAD"], ["dev", "3", "1"])
