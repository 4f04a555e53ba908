"""The list of commits is read by the page where the server can do that, and whole where it cannot."""

import json
import random

import pytest

from omnifeed.store import Halt, Unreachable, open_source
from omnifeed.store.errors import Reason
from omnifeed.store.open import SourceOptions, open_with
from omnifeed.store.server import commit_list
from omnifeed.store.server.history import ServerHistory
from omnifeed.store.server.http import Client
from tests.support.memory import InMemory
from tests.support.standin import Reply, StandIn
from tests.support.standin_graphs import Script


def grow(script, commits):
    for _ in range(commits):
        script.write(Person={"ada": {"age": len(script.steps)}})
    return script


def people(commits):
    return grow(Script(Person={"age": "I32"}), commits)


def count_listed(server):
    """Returns a list that gets the number of commits in each page that the server sends."""
    sizes = []
    server.tamper = lambda route, reply: (
        sizes.append(len(json.loads(reply.body)["commits"])) if route == "commits" else None
    )
    return sizes


@pytest.fixture
def small_pages(monkeypatch):
    monkeypatch.setattr(commit_list, "FIRST_PAGE", 2)
    monkeypatch.setattr(commit_list, "LARGEST_PAGE", 5)


@pytest.mark.parametrize("start", ["snapshot", "now"])
def test_a_start_lists_commits_only_back_to_the_checkpoint(start):
    script = people(3000)
    with StandIn(script.steps, later=True) as server:
        sizes, connector = count_listed(server), InMemory(server.url, {"start": start})
        connector.run()
        assert sizes == [32]
        for behind, pages in ((0, [32]), (20, [32]), (40, [32, 32, 1000])):
            published = len(connector.published.events())
            grow(script, behind)
            sizes.clear()
            connector.run()
            assert len(connector.published.events()) == published + behind
            assert sizes == pages


def test_a_poll_the_branches_and_the_search_for_type_ids_list_only_the_newest_commits():
    script = people(300)
    with StandIn(script.steps, later=True) as server:
        sizes, served = count_listed(server), open_source(server.url)
        head = served.head()
        grow(script, 20)
        assert [commit.id for commit in served.commits(head)] == [step.id for step in script.steps[-20:]]
        assert served.branches() == {"main": served.head()}
        served = open_with(server.url, SourceOptions(needs_type_ids=True))
        assert served.snapshot(served.anchor()).pin("Person").type.public_id == script.types["Person"].id
        assert sizes == [32] * 4


def test_release_0_10_is_not_asked_for_pages():
    with StandIn(people(40).steps) as server:
        assert len(open_source(server.url).commits()) == 41
        assert [params for route, params, _ in server.requests if route == "commits"] == [{}]


@pytest.mark.parametrize(("later", "opaque"), [(True, False), (True, True), (False, False)])
@pytest.mark.parametrize("seed", range(3))
@pytest.mark.slow
def test_any_order_of_reads_and_restores_gives_the_servers_history(small_pages, later, opaque, seed):
    chance, steps = random.Random(seed), people(60).steps
    with StandIn(steps, later) as server:
        server.opaque, server.visible = opaque, 30
        for _ in range(4):
            history = ServerHistory(Client(server.url, None, None, 5), "crm", "main")
            assert history.identity.id == steps[0].id
            for _ in range(6):
                server.visible = min(max(server.visible + chance.choice([-9, -1, 0, 1, 3, 9]), 1), len(steps))
                ids = [step.id for step in steps[: server.visible]]
                assert history.head().id == ids[-1]
                a, b = sorted(max(len(ids) - 1 - int(chance.expovariate(0.2)), 0) for _ in range(2))
                last = history.index_of(ids[b])
                assert [commit.id for commit in history.between(ids[a], ids[b])] == ids[a + 1 : b + 1]
                assert (history.index_of(ids[a]), history.index_of(ids[b])) == (last - (b - a), last)
                assert [commit.id for commit in history.commits(history.commit(ids[a]))] == ids[a + 1 :]
                assert not any(history.has(step.id) for step in steps[server.visible :])
            assert [commit.id for commit in history.commits(None)] == ids


@pytest.mark.parametrize("fault", ["refused", "no token", "same token"])
def test_a_list_that_breaks_off_is_not_taken_for_the_whole_history(small_pages, fault):
    def tamper(route, reply):
        if route == "commits" and (token := server.requests[-1][1].get("page_token")):
            if fault == "refused":
                return Reply(400, {"error": "invalid page token"}, reply.headers)
            return Reply(
                200, json.loads(reply.body) | {"next_page_token": token if fault == "same token" else None}
            )

    with StandIn(people(20).steps, later=True) as server:
        served, server.tamper = open_source(server.url), tamper
        with pytest.raises(Unreachable if fault == "refused" else Halt) as error:
            served.commits()
        assert fault == "refused" or error.value.reason is Reason.CORRUPT
        server.tamper = None
        assert len(served.commits()) == 21
