"""`log`, `diff`, `get`, `export` and `branches`, and the Python API beneath them."""

import doctest
import json
import random
import re
import shlex
import subprocess
from collections import Counter
from itertools import accumulate

import pyarrow as pa
import pytest

from omnifeed import feed
from omnifeed.store import UsageError, open_source
from omnifeed.store.model import Cost
from tests.support.cli import OMNIFEED, Samples, omnifeed
from tests.support.graphs import CHECKOUT, UNBROKEN, exactly
from tests.support.processes import free_port
from tests.support.writer import GraphWriter

PAGE = CHECKOUT / "docs/history.md"


def in_any_order(lines):
    return exactly(sorted(lines, key=lambda line: (line.get("type") or line["edge"], line["data"]["id"])))


def commit_id(step):
    return step["commit"]["graph_commit_id"]


def states(recording):
    """{commit id: {(type, id): image}} on every branch, from the engine's changes alone."""
    found = {}
    for branch in recording.branches():
        by_commit = {commit_id(step): [] for step in recording.steps(branch)}
        for change in recording.changes(branch):
            by_commit[change["cause"]["graph_commit_id"]].append(change)

        def applied(state, changes):
            state = state | {(c["type"]["name"], c["id"]): c.get("after") for c in changes}
            return {key: image for key, image in state.items() if image}

        found |= zip(by_commit, list(accumulate(by_commit.values(), applied, initial={}))[1:], strict=True)
    return found


@pytest.mark.parametrize("graph", [*UNBROKEN, "cleanup"])
@pytest.mark.slow
def test_export_equals_the_engines_on_every_branch(recorded, graph):
    recording = recorded(graph)
    for branch in recording.branches():
        exported = omnifeed("export", recording.graph, "--at", branch).lines
        assert in_any_order(exported) == in_any_order(recording.export(branch)), branch


@pytest.mark.parametrize("graph", ["blobs", "branches", "random-1", "random-2"])
@pytest.mark.slow
def test_the_changes_of_every_branch_off_main_equal_the_engines(recorded, graph):
    recording = recorded(graph)
    others = [branch for branch in recording.branches() if branch != "main"]
    assert others
    for branch in others:
        changes = omnifeed("changes", recording.graph, "--branch", branch, "--format", "omnigraph").lines
        assert exactly(changes) == exactly(recording.changes(branch)), branch


@pytest.mark.slow
def test_export_equals_the_engines_at_every_commit_of_a_changing_schema(recorded):
    schema = recorded("schema")
    for commit in map(commit_id, schema.steps()):
        exported = omnifeed("export", schema.graph, "--at", commit).lines
        assert in_any_order(exported) == in_any_order(schema.export(commit))


def test_a_commit_may_be_named_by_a_prefix_in_either_case_from_any_branch(recorded):
    branches = recorded("branches")
    prefix = commit_id(branches.steps("nested")[-1])[:12].lower()
    exported = omnifeed("export", branches.graph, "--at", prefix).lines
    assert in_any_order(exported) == in_any_order(branches.export("nested"))


@pytest.mark.parametrize("graph", ["branches", "random-2"])
@pytest.mark.slow
def test_diff_of_random_pairs_is_the_difference_of_their_states(recorded, graph):
    recording = recorded(graph)
    known, rng = states(recording), random.Random(graph)
    for old, new in (rng.sample(sorted(known), 2) for _ in range(8)):
        before, after = known[old], known[new]
        expected = {
            key: (before.get(key), after.get(key))
            for key in before | after
            if before.get(key) != after.get(key)
        }
        lines = omnifeed("diff", recording.graph, old, new, "--format", "omnigraph").lines
        assert {(c["type"]["name"], c["id"]): (c.get("before"), c.get("after")) for c in lines} == expected
        assert len(lines) == len(expected)


@pytest.mark.slow
def test_diff_across_schema_changes_leads_from_one_state_to_the_other(recorded):
    schema, rng = recorded("schema"), random.Random(4)
    source, commits = open_source(schema.graph), [commit_id(step) for step in schema.steps()]
    for old, new in (rng.sample(commits, 2) for _ in range(10)):
        # By type id, since types are renamed and names are used again.
        before, after = (
            {
                (id, key): row
                for id, pin in source.snapshot(source.find(commit)).pins.items()
                for key, row in schema.state(commit).get((pin.type.kind, pin.type.name), {}).items()
            }
            for commit in (old, new)
        )
        lines = omnifeed("diff", schema.graph, old, new, "--format", "omnigraph").lines
        ops = {(change["type"]["id"], change["id"]): change["op"] for change in lines}
        assert {key for key in ops if ops[key] == "insert"} == after.keys() - before.keys()
        assert {key for key in ops if ops[key] == "delete"} == before.keys() - after.keys()
        for change in lines:
            for side, state in (("before", before), ("after", after)):
                if side in change:
                    row = state[change["type"]["id"], change["id"]]
                    assert change[side]["properties"] == {
                        k: v for k, v in row.items() if k not in ("id", "src", "dst")
                    }
        for key in before.keys() & after.keys() - ops.keys():
            shared = before[key].keys() & after[key].keys() - {"age"}  # That name is two properties.
            assert all(before[key][name] == after[key][name] for name in shared)


@pytest.mark.slow
def test_diff_uses_the_candidate_scan_backwards_too(recorded, tmp_path):
    large = recorded("large")
    old, new = (commit_id(step) for step in (large.steps()[0], large.steps()[10]))
    lines = omnifeed("diff", large.graph, new, old, "--stats", tmp_path / "stats").lines
    stats = Samples((tmp_path / "stats").read_text())
    assert stats("intervals_total") == stats("intervals_total", path="pruned") > 0
    assert (
        0
        < len(lines)
        <= stats("rows_scanned_total")
        <= 4 * sum(len(s["changes"]) for s in large.steps()[1:11])
    )


@pytest.mark.parametrize(("graph", "branch"), [("basics", "main"), ("branches", "team/a")])
@pytest.mark.slow
def test_log_counts_what_the_engine_counts(recorded, graph, branch):
    recording = recorded(graph)
    *log, first = omnifeed("log", recording.graph, "--branch", branch, "--json").lines
    assert (first["parent_commit_id"], first["changes"]) == (None, {})
    for entry, step in zip(log, reversed(recording.steps(branch)), strict=True):
        assert entry["commit_id"] == commit_id(step)
        assert entry["merged_parent_commit_id"] == step["commit"].get("merged_parent_commit_id")
        counts = {(type, op): n for type, ops in entry["changes"].items() for op, n in ops.items() if n}
        assert counts == Counter((change["type"]["name"], change["op"]) for change in step["changes"])
    assert omnifeed("log", recording.graph, "--branch", branch, "--json", "-n", 2).lines == log[:2]


def test_branches_lists_each_head(recorded):
    recording = recorded("branches")
    heads = {line["branch"]: line["head"] for line in omnifeed("branches", recording.graph, "--json").lines}
    assert heads == {branch: commit_id(recording.steps(branch)[-1]) for branch in recording.branches()}


def test_get_gives_each_entity_whatever_its_id(recorded):
    types = recorded("types")
    for (_, type), rows in types.state().items():
        for id, row in rows.items():
            assert exactly(omnifeed("get", types.graph, "--", type, id).lines) == exactly([row])


@pytest.mark.slow
def test_history_gives_an_entitys_changes_through_deletes_merges_and_renames(recorded):
    for graph, branch, type, name in (
        ("basics", "main", "Person", "Person"),
        ("branches", "team/a", "Person", "Person"),
        ("schema", "main", "Human", "Person"),
    ):
        recording = recorded(graph)
        changes = [c for c in recording.changes(branch) if c["type"]["name"] in (type, name)]
        for id, _ in Counter(change["id"] for change in changes).most_common(2):
            arguments = ["--history", "--branch", branch, "--format", "omnigraph"]
            assert omnifeed("get", recording.graph, type, id, *arguments).lines == [
                c for c in changes if c["id"] == id
            ]


def test_the_commands_take_settings_that_select_a_view(recorded):
    graph = recorded("basics").graph
    settings = {"views": {"jobs": {"path": ["WorksAt"]}}, "select.types": ["jobs", "Person"]}
    assert {line["type"] for line in omnifeed("export", graph, settings=settings).lines} == {"Person"}
    log = omnifeed("log", graph, "--json", "-n", 5, settings=settings).lines
    assert {type for entry in log for type in entry["changes"]} <= {"Person"}
    assert omnifeed("get", graph, "Person", "ada", settings=settings).lines[0]["id"] == "ada"


def test_get_uses_the_id_index(tmp_path, monkeypatch):
    rng, graph = random.Random(1), GraphWriter(tmp_path / "g.omni", {"Item": {"n": pa.int32()}})
    ids = sorted(rng.randbytes(16).hex() for _ in range(100_000))
    rows = pa.table({"id": ids, "n": range(len(ids))}, graph.datasets["Item"].schema)
    plain, indexed = graph.commit(append={"Item": rows}), graph.optimize()
    read = {}
    for commit in (plain, indexed):
        source, cost = open_source(graph.path), Cost()
        monkeypatch.setattr("omnifeed.feed.entity.Cost", lambda cost=cost: cost)
        assert feed.get(source.snapshot(source.find(commit)), "Item", ids[77_777])["n"].to_pylist() == [
            77_777
        ]
        read[commit] = cost.bytes
    assert 0 < read[indexed] < read[plain] / 5


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        ("diff 01 main", "commits start with '01'"),
        ("diff main nope", "There is no commit or branch 'nope'"),
        ("export --at ''", "There is no commit or branch ''"),
        ("export --branch nope", "Choose from: main"),
        ("get Nope ada", "Choose from: Company, Knows, Person, WorksAt"),
        ("get Person nobody", "There is no Person 'nobody'"),
        ("get Person nobody --history", "There has never been a Person 'nobody'"),
        ("get Person ada --blob name", "has no blob property 'name'"),
        ("get Person ada --set select.types=[Company]", "do not select Person"),
    ],
)
@pytest.mark.slow
def test_a_question_that_has_no_answer_is_wrong_usage(recorded, arguments, said):
    command, *rest = shlex.split(arguments)
    assert said in omnifeed(command, recorded("basics").graph, *rest, status=2).messages


@pytest.mark.slow
def test_output_piped_into_head_ends_quietly(tmp_path):
    graph = GraphWriter(tmp_path / "g.omni", {"Item": {}})
    graph.commit(append={"Item": [{"id": str(n)} for n in range(50_000)]})
    with subprocess.Popen(
        [OMNIFEED, "export", graph.path], stdout=subprocess.PIPE, stderr=subprocess.PIPE
    ) as child:
        assert json.loads(child.stdout.readline()) == {"type": "Item", "data": {"id": "0"}}
        child.stdout.close()
        assert (child.stderr.read(), child.wait()) == (b"", 0)


def test_the_api_finds_types_under_either_name_and_refuses_unknown_names(recorded):
    schema = recorded("schema")
    source = open_source(schema.graph)
    first, head = (source.snapshot(source.find(name)) for name in (commit_id(schema.steps()[0]), "main"))
    assert sorted(
        op for e in feed.changes(first, head, types="Tag") for op in e.to_table()["op"].to_pylist()
    ) == [
        "delete",
        "delete",
        "insert",
    ]
    assert {emit.type.name for emit in feed.changes(first, head, types=["Person"])} == {"Human"}
    with pytest.raises(UsageError, match="Choose from: Human, Knows, Tag, Team"):
        list(feed.changes(first, head, types=["Nope"]))
    with pytest.raises(UsageError, match="Human has no column 'name'"):
        feed.get(head, "Human", "a", columns=["name"])


@pytest.mark.parametrize("scheme", ["http", "HTTPS"])
@pytest.mark.parametrize(
    ("command", "rest"), [("diff", ["a", "b"]), ("get", ["Tag", "a"]), ("export", ["--at", "a"])]
)
def test_a_command_that_needs_the_files_refuses_a_server_without_reaching_it(scheme, command, rest):
    nobody_listens = f"{scheme}://127.0.0.1:{free_port()}/graphs/x"
    assert "cannot work over HTTP" in omnifeed(command, nobody_listens, *rest, status=2).messages


@pytest.fixture
def as_on_the_page(recorded, monkeypatch):
    recording = recorded("branches")
    recording.graph.rename(recording.folder / "crm.omni")
    monkeypatch.chdir(recording.folder)


@pytest.mark.slow
def test_the_pages_commands_print_what_it_shows(as_on_the_page):
    blocks = "".join(re.findall(r"```console\n(.*?)```", PAGE.read_text(), re.DOTALL))
    examples = re.findall(r"^\$ omnifeed (.*)\n((?:[^$].*\n)*)", blocks, re.MULTILINE)
    assert {command.split()[0] for command, _ in examples} == {"log", "diff", "get", "export", "branches"}
    for command, shown in examples:
        assert omnifeed(*shlex.split(command)).stdout == shown, command


@pytest.mark.slow
def test_the_pages_python_does_what_it_shows(as_on_the_page):
    text = "\n".join(re.findall(r"```pycon\n(.*?)```", PAGE.read_text(), re.DOTALL))
    failed, tried = doctest.DocTestRunner().run(
        doctest.DocTestParser().get_doctest(text, {}, PAGE.name, None, 0)
    )
    assert tried > 10
    assert not failed
