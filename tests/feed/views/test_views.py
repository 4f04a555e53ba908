"""The delta join against the plain join."""

import json
import random
from itertools import pairwise

import pyarrow as pa
import pytest

from omnifeed import feed
from omnifeed.feed.emit import Op, ScanOptions
from omnifeed.feed.views import rows as view_module
from omnifeed.feed.views.plan import DeltaPlan, Input, View, delta_plan, drop_as_of, position_name
from omnifeed.feed.views.rows import view_changes, view_rows
from omnifeed.store import open_source
from omnifeed.store.model import Cost
from tests.support.writer import GraphWriter

SHOWN = {"Person": ["name"], "Company": ["name"], "WorksAt": ["role"], "Knows": ["since"]}
ENDS = {"WorksAt": ("Person", "Company"), "Knows": ("Person", "Person")}
PATHS = [
    ["WorksAt"],
    ["Knows"],
    ["Knows", "WorksAt"],
    ["WorksAt", "~WorksAt"],
    ["~Knows", "Knows", "WorksAt"],
]


def types_along(path):
    types = []
    for step in path:
        near, far = ENDS[step.lstrip("~")][:: -1 if step[0] == "~" else 1]
        types += [near, step.lstrip("~"), far][bool(types) :]
    return types


def make_view(path, snapshot):
    inputs = []
    for at, type in enumerate(types_along(path)):
        names = SHOWN[type] if at % 2 else ["id", *SHOWN[type]]
        ends = ("dst", "src") if at % 2 and path[at // 2][0] == "~" else ("src", "dst") if at % 2 else ()
        inputs.append(
            Input(snapshot.pin(type).type.id, tuple((n, f"{position_name(at)}_{n}") for n in names), *ends)
        )
    return View("v", tuple(inputs))


def state_of(snapshot):
    state = {type: {} for type in SHOWN}
    for emit in feed.rows(snapshot):
        state[emit.type.name] |= {row["id"]: row for row in emit.after.to_pylist()}
    return state


def plain_join(path, state):
    types = types_along(path)
    walks = [[node] for node in state[types[0]].values()]
    for step, edge_type, node_type in zip(path, types[1::2], types[2::2], strict=True):
        near, far = ("dst", "src") if step[0] == "~" else ("src", "dst")
        leaving = {}
        for edge in state[edge_type].values():
            if edge[far] in state[node_type]:
                leaving.setdefault(edge[near], []).append([edge, state[node_type][edge[far]]])
        walks = [walk + onward for walk in walks for onward in leaving.get(walk[-1]["id"], [])]
    rows = {}
    for walk in walks:
        edges = [edge["id"] for edge in walk[1::2]]
        id = edges[0] if len(edges) == 1 else json.dumps(edges, separators=(",", ":"), ensure_ascii=False)
        rows[id] = {"id": id}
        for at, (type, row) in enumerate(zip(types, walk, strict=True)):
            rows[id] |= {
                f"{position_name(at)}_{n}": row[n] for n in (SHOWN[type] if at % 2 else ["id", *SHOWN[type]])
            }
    return rows


def apply(rows, emits):
    """Replays events, insisting on order, on exact before images, and that each changes something."""
    events = [event for emit in emits for event in emit.to_table().to_pylist()]
    ids = [event["key"]["id"].encode() for event in events]
    assert ids == sorted(set(ids))
    for event in events:
        id = event["key"]["id"]
        assert event["before"] == rows.pop(id, None) != event["after"]
        if event["after"]:
            rows[id] = event["after"]
    return rows


def random_history(path, seed):
    """Few nodes and many edges: self-loops, dangling edges, awkward ids, and commits that change everything."""
    rng, text = random.Random(seed), pa.string()
    graph = GraphWriter(
        path,
        {"Person": {"name": text, "age": pa.int64()}, "Company": {"name": text}},
        {"WorksAt": ("Person", "Company", {"role": text}), "Knows": ("Person", "Person", {"since": text})},
    )
    ids = {"Person": ["a", "b'", 'c"\\', "é\n", ""], "Company": ["a", "x", "y z"]}
    ids |= {"WorksAt": [f"w{n}" for n in range(6)], "Knows": ['k"', "k\\", "k,", "k3", "k4", "k5"]}

    def row(type, id):
        ends = dict(zip(("src", "dst"), (rng.choice(ids[end]) for end in ENDS.get(type, ())), strict=False))
        return {"id": id, "age": rng.randrange(3), SHOWN[type][0]: rng.choice(["p", "q", None]), **ends}

    for number in range(14):
        types = list(ids) if number % 3 == 0 else rng.sample(list(ids), 2)
        upsert = {type: [row(type, id) for id in rng.sample(ids[type], 3)] for type in types}
        graph.commit(upsert=upsert, delete={type: [rng.choice(ids[type])] for type in rng.sample(types, 2)})
        if number == 7:
            graph.optimize()
    return path


class History:
    def __init__(self, path):
        source = open_source(path)
        self.snapshots = [source.snapshot(commit) for commit in source.commits()]
        self.states = [state_of(snapshot) for snapshot in self.snapshots]

    def check(self, path, install_at=0, follow=None):
        view, rows = make_view(path, self.snapshots[-1]), {}
        apply(rows, view_rows(view, self.snapshots[install_at], ScanOptions(), Cost()))
        assert rows == plain_join(path, self.states[install_at])
        later = list(pairwise(self.snapshots[install_at:]))[:follow]
        for (before, after), state in zip(later, self.states[install_at + 1 :], strict=False):
            apply(rows, view_changes((view, before), (view, after), ScanOptions(), Cost()))
            assert rows == plain_join(path, state)
        return rows


@pytest.fixture(scope="module", params=[1])
def seeded(request, tmp_path_factory):
    return History(random_history(tmp_path_factory.mktemp("views") / "g.omni", request.param))


@pytest.mark.parametrize("path", PATHS, ids="-".join)
@pytest.mark.slow
def test_after_every_seeded_commit_the_replay_is_the_plain_join_wherever_it_was_installed(seeded, path):
    seeded.check(path)
    assert any(plain_join(path, state) for state in seeded.states)
    for install_at in (1, 7, len(seeded.snapshots) - 1):
        seeded.check(path, install_at, follow=2)


@pytest.mark.parametrize(("graph", "paths"), [("random-1", PATHS[::4]), ("random-2", PATHS[1:3])])
@pytest.mark.slow
def test_after_every_recorded_commit_the_replay_is_the_plain_join(recorded, graph, paths):
    history = History(recorded(graph).graph)
    for path in paths:
        assert history.check(path)
        for install_at in (len(history.snapshots) // 2, len(history.snapshots) - 1):
            history.check(path, install_at, follow=2)


def test_the_check_fails_if_the_rewrite_drops_the_non_strict_path_too(seeded, monkeypatch):
    monkeypatch.setattr(view_module, "drop_as_of", lambda plan: DeltaPlan((), plan.paths))
    with pytest.raises(AssertionError):
        seeded.check(["Knows"], install_at=len(seeded.snapshots) - 1)


def test_two_of_a_one_edge_views_three_paths_are_dropped_at_install_and_read_nothing(seeded):
    plan = drop_as_of(delta_plan(3))
    assert ([path.input for path in plan.paths], [path.input for path in plan.dropped]) == ([2], [0, 1])
    head, state = seeded.snapshots[-1], seeded.states[-1]
    view, costs = make_view(["Knows"], head), {True: Cost(), False: Cost()}
    # The first lookups also summarize the keys.
    list(view_rows(view, head, ScanOptions(), Cost(), drop=False))
    results = [
        apply({}, view_rows(view, head, ScanOptions(), cost, drop=drop)) for drop, cost in costs.items()
    ]
    assert results[0] == results[1] != {}
    assert costs[False].rows - costs[True].rows == len(state["Person"]) + len(state["Knows"])


@pytest.mark.slow
def test_resuming_from_every_key_gives_exactly_the_rest(seeded):
    view = make_view(["Knows", "WorksAt"], seeded.snapshots[-1])
    sides = (view, seeded.snapshots[4]), (view, seeded.snapshots[-1])
    whole = list(view_changes(*sides, ScanOptions(max_rows=1, sort_bytes=1), Cost()))
    assert len(whole) > 2
    for at, emit in enumerate(whole):
        rest = view_changes(*sides, ScanOptions(max_rows=1, after_key=emit.continuation.key), Cost())
        assert [e.to_table().to_pylist() for e in rest] == [e.to_table().to_pylist() for e in whole[at + 1 :]]


@pytest.fixture
def hub(tmp_path):
    graph = GraphWriter(
        tmp_path / "g.omni",
        {"Person": {"name": pa.string(), "age": pa.int64()}, "Company": {"name": pa.string()}},
        {"WorksAt": ("Person", "Company", {"role": pa.string()})},
    )
    people = [{"id": f"p{n}", "name": "old"} for n in range(300)]
    jobs = [{"id": f"w{n}", "src": f"p{n}", "dst": "hub"} for n in range(300)]
    graph.commit(append={"Person": people, "Company": [{"id": "hub", "name": "old"}], "WorksAt": jobs})
    return graph


def last_commit(graph, path, cost, options=None):
    source = open_source(graph.path)
    before, after = map(source.snapshot, source.commits()[-2:])
    view = make_view(path, after)
    return list(view_changes((view, before), (view, after), options or ScanOptions(), cost))


def test_a_change_to_a_property_that_is_not_shown_costs_no_lookup(hub):
    hub.commit(upsert={"Person": [{"id": "p1", "name": "old", "age": 3}]})
    cost = Cost()
    assert last_commit(hub, ["WorksAt"], cost) == []
    assert (cost.lookups, cost.rows) == (0, 2)


def test_a_later_change_reads_only_the_rows_that_it_joins(hub):
    for id in ("p1", "p2"):
        hub.commit(upsert={"Person": [{"id": id, "name": "new"}]})
    source, costs = open_source(hub.path), []
    for before, after in pairwise(map(source.snapshot, source.commits()[-3:])):
        view, cost = make_view(["WorksAt"], after), Cost()
        assert sum(map(len, view_changes((view, before), (view, after), ScanOptions(), cost))) == 1
        costs.append(cost.rows)
    assert costs[1] < 20 < 300 < costs[0]


def test_a_hub_fans_out_in_bounded_batches_with_lookups_that_do_not_follow_its_size(hub):
    hub.commit(upsert={"Company": [{"id": "hub", "name": "new"}]})
    cost = Cost()
    emits = last_commit(hub, ["WorksAt", "~WorksAt"], cost, ScanOptions(sort_bytes=4 << 20))
    assert sum(map(len, emits)) == 300 * 300
    assert max(map(len, emits)) <= ScanOptions.max_rows and len(emits) < 100
    assert {op for emit in emits for op in emit.ops.tolist()} == {Op.UPDATE}
    assert cost.lookups < 100
