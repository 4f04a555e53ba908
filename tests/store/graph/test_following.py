"""A graph that changes while it is open: what each poll costs, and what it notices."""

import shutil

import lance
import pytest

from omnifeed.store import Halt, Unreachable, open_source
from omnifeed.store.errors import NoBranch, Reason
from tests.support.graphs import Player
from tests.support.reading import ids, outline, outline_of


def halts(read, reason):
    """Every time, not only the first."""
    for _ in range(3):
        with pytest.raises(Halt) as raised:
            read()
        assert raised.value.reason is reason


@pytest.mark.parametrize("format", [6, 18])
def test_an_idle_poll_on_object_storage_is_one_request(original, rewritten, s3, name, trusting, format):
    graph = original("branches").graph if format == 6 else rewritten("branches", format).path
    uri = s3.upload(graph, f"{name}/graph.omni")
    with s3.proxy() as proxy:
        source = open_source(uri, branch="nested", storage_options=proxy.reader.storage_options)
        expected = original("branches") if format == 6 else rewritten("branches", format)
        assert outline(source) == outline_of(expected.changes("nested"))
        head, before = source.head(), len(proxy.requests)
        assert [source.commits(head) for _ in range(5)] == [[]] * 5
        assert len(proxy.requests) - before == 5


def test_following_reads_only_what_the_manifest_gained(recorded, spy, trusting):
    recording = recorded("basics")
    player = Player(recording.graph)
    source = open_source(recording.graph)
    position, seen = source.head(), []
    while player.step():
        spy.clear()
        new = source.commits(position)
        for position in new:
            seen.append(source.snapshot(position).commit.id)
        assert spy.scans == [1] * len(new)
        assert not [path for verb, path in spy.calls if verb == "list" or "__manifest/_versions" not in path]
    assert seen == [step["commit"]["graph_commit_id"] for step in recording.steps()]


@pytest.mark.parametrize("format", [9, 18])
@pytest.mark.slow
def test_following_a_later_format_reads_one_fragment_per_commit(begin, spy, trusting, format):
    graph = begin("basics", format).play(1)
    source = open_source(graph.path)
    position = source.head()
    for _ in range(8):
        graph.play(1)
        spy.clear()
        [position] = source.commits(position)
        source.snapshot(position)
        assert (position.id, spy.scans) == (graph.main.head["id"], [1])
        assert not [path for verb, path in spy.calls if verb == "list" or "/__manifest/" not in path]


def test_a_reader_far_behind_reads_the_history_once_while_the_writer_goes_on(begin, spy):
    graph = begin("basics", 18).play(9)
    source = open_source(graph.path)
    genesis = source.origin()
    graph.play(2)
    spy.clear()
    assert [commit.id for commit in source.commits(genesis)] == [r["id"] for r in graph.records.values()][1:]
    assert not [path for _, path in spy.calls if "__history" in path]


@pytest.mark.slow
def test_a_start_from_a_checkpoint_does_not_read_the_manifest_per_commit(original, spy):
    graph = original("random-1").graph
    commits = open_source(graph).commits()
    spy.clear()
    source = open_source(graph)
    assert source.commits(commits[-4]) == commits[-3:]
    # The head's fragments, once, and the first commit's.
    assert sum(spy.scans) == len(lance.dataset(graph / "__manifest").get_fragments()) + 1
    source.commits(commits[0])
    spy.clear()
    for position in (commits[-2], commits[0], commits[-1], commits[5]):
        assert source.commits(position) == commits[commits.index(position) + 1 :]
    assert spy.scans == []


@pytest.mark.parametrize("behind", [2, 30, 100])
@pytest.mark.slow
def test_no_commit_is_lost_however_many_come_between_two_polls(recorded, behind):
    recording = recorded("large" if behind > 64 else "random-2")
    expected = open_source(recording.graph).commits()
    player = Player(recording.graph)
    source = open_source(recording.graph)
    seen = [source.head()]
    while player.waiting:
        player.play(until=player.version + behind)
        seen += source.commits(seen[-1])
    assert seen == expected


def test_another_graph_in_the_same_place_stops_until_the_first_is_back(recorded, original, put, watchful):
    graph = recorded("basics").graph
    source = open_source(graph)
    head = source.head()
    put(original("schema").graph, graph)
    halts(source.head, Reason.OTHER_SOURCE)
    halts(lambda: source.snapshot(head), Reason.OTHER_SOURCE)
    put(original("basics").graph, graph)
    assert source.head() == head and ids(source.snapshot(head))


def test_a_graph_restored_from_an_older_backup_has_diverged(recorded, put):
    recording = recorded("cleanup")
    source = open_source(recording.graph)
    commits = source.commits()
    put(recording.folder / "early.omni", recording.graph)
    halts(lambda: source.commits(commits[-1]), Reason.DIVERGED)
    assert source.commits() == commits[: len(source.commits())] != commits


def test_a_volume_that_goes_away_is_waited_for(recorded, tmp_path):
    graph = recorded("branches").graph
    sources = [open_source(graph), open_source(graph, branch="nested")]
    heads = [source.head() for source in sources]
    graph.rename(tmp_path / "away")
    for source in sources * 2:
        with pytest.raises(Unreachable):
            source.head()
    (tmp_path / "away").rename(graph)
    assert [source.head() for source in sources] == heads


def test_a_deleted_branch_stops(recorded):
    graph = recorded("branches").graph
    source = open_source(graph, branch="behind")
    (graph / "__manifest/_refs/branches/behind.json").unlink()
    shutil.rmtree(graph / "__manifest/tree/behind")
    halts(source.head, Reason.BRANCH_DELETED)


def test_a_branch_made_again_stops_even_in_the_middle_of_a_commit(original, put, tmp_path, watchful):
    recording = original("branches")
    graph = put(recording.folder / "first-life.omni", tmp_path / "graph.omni")
    source = open_source(graph, branch="reborn")
    [pin] = [pin for pin in source.snapshot(source.head()).pins.values() if pin.state[1] == "reborn"]
    put(recording.graph, graph)
    halts(pin.open, Reason.BRANCH_RECREATED)
    halts(source.head, Reason.BRANCH_RECREATED)


def test_another_branch_made_again_is_read_in_its_new_life(original, put, tmp_path):
    recording = original("branches")
    graph = put(recording.folder / "first-life.omni", tmp_path / "graph.omni")
    source = open_source(graph)
    for life in ("reborn.first-life", "reborn"):
        exported = {type: set(rows) for (_, type), rows in recording.state(life).items()}
        assert ids(source.snapshot(source.find("reborn"))) == exported
        put(recording.graph, graph)


@pytest.mark.parametrize("format", [8, 14, 18])
def test_later_formats_tell_a_deleted_branch_from_one_made_again(begin, watchful, format):
    graph = begin("basics", format).play(1)
    graph.create_branch("team/x")
    source = open_source(graph.path, branch="team/x")
    graph.delete_branch("team/x")
    halts(source.head, Reason.BRANCH_DELETED)
    with pytest.raises(NoBranch):
        open_source(graph.path, branch="team/x")
    graph.create_branch("team/x")
    halts(source.head, Reason.BRANCH_RECREATED)
    assert open_source(graph.path, branch="team/x").identity.witness != source.identity.witness


def test_format_18_lists_no_branch_that_is_half_made_or_half_deleted(begin, trusting):
    graph = begin("basics", 18).play(1)
    for name in ("whole", "unmade", "marked"):
        graph.create_branch(name)
    follower = open_source(graph.path, branch="marked")
    shutil.rmtree(graph.path / "__manifest/tree" / graph.trees["unmade"].ref)
    graph.trees["marked"].update_config({"omnigraph.tombstone": "1|x|0"})
    assert list(open_source(graph.path).branches()) == ["main", "whole"]
    halts(follower.head, Reason.BRANCH_DELETED)
