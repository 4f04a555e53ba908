"""The token, TLS, redirects, retries and limits."""

import logging
import threading
import time

import pytest

from omnifeed.store import Halt, Unreachable, UsageError, open_source
from omnifeed.store.errors import Reason
from omnifeed.store.server import http
from tests.support.processes import free_port
from tests.support.standin import Reply, StandIn, certificate
from tests.support.standin_graphs import Script
from tests.support.standin_reading import history_events

TOKEN = "s3cret-token"


@pytest.fixture
def steps():
    script = Script(Person={"age": "I32"})
    script.write(Person={"ada": {"age": 1}, "bo": {"age": 2}})
    return script.steps


@pytest.fixture
def server(steps):
    with StandIn(steps) as server:
        yield server


def first(server, replies):
    """Sends these replies in place of the next ones."""
    server.tamper = lambda route, reply: replies.pop(0) if replies else None


def test_a_refusal_names_the_missing_permission(server):
    server.tokens = {TOKEN: {"read"}, "powerless": set()}
    for token, advice in ((None, "Set source.token"), ("wrong", "Set source.token"), ("powerless", "Grant")):
        with pytest.raises(Halt, match=f"`read` permission.*{advice}") as error:
            open_source(server.url, token=token)
        assert error.value.reason is Reason.DENIED
    assert len(server.routes()) == 3
    source = open_source(server.url, token=f"{TOKEN}\n")
    with pytest.raises(Halt, match=r"`export` permission.*Grant `export`") as error:
        source.anchor()
    assert error.value.reason is Reason.DENIED
    with pytest.raises(Halt, match="`export` permission"):
        source.anchor()
    server.tokens[TOKEN].add("export")
    source.anchor()


def test_tls_trusts_the_given_authority_and_no_other(steps, tmp_path):
    (tmp_path / "other").mkdir()
    ours, other = certificate(tmp_path), certificate(tmp_path / "other")
    with StandIn(steps, tls=ours) as server:
        for ca_file in (None, str(other[0])):
            with pytest.raises(UsageError, match=r"not trusted.*source.ca_file"):
                open_source(server.url, token=TOKEN, ca_file=ca_file)
        assert not server.requests
        assert open_source(server.url, ca_file=str(ours[0])).anchor().id == steps[-1].id
        with pytest.raises(UsageError, match=r"Cannot load source.ca_file"):
            open_source(server.url, ca_file=str(tmp_path / "missing.pem"))


def test_a_certificate_for_another_host_is_refused(steps, tmp_path):
    paths = certificate(tmp_path, "127.0.0.2")
    with StandIn(steps, tls=paths) as server, pytest.raises(UsageError, match="not trusted"):
        open_source(server.url, ca_file=str(paths[0]))


def redirect(front, to, status=307):
    def tamper(route, reply):
        query = "&".join(f"{name}={value}" for name, value in front.requests[-1][1].items())
        return Reply(status, headers={"Location": f"{to}/{route}?{query}"})

    front.tamper = tamper


@pytest.mark.parametrize("status", [301, 302, 307, 308])
def test_a_redirect_to_another_host_is_followed_without_the_token(steps, server, status):
    with StandIn(steps) as elsewhere:
        redirect(server, elsewhere.url, status)
        assert open_source(server.url, token=TOKEN).anchor().id == steps[-1].id
        assert {headers["Authorization"] for *_, headers in server.requests} == {f"Bearer {TOKEN}"}
        assert {headers["Authorization"] for *_, headers in elsewhere.requests} == {None}
        elsewhere.tokens = {TOKEN: {"read"}}
        with pytest.raises(Halt, match="where the token is not sent"):
            open_source(server.url, token=TOKEN)


def test_a_redirect_within_the_host_keeps_the_token(server):
    server.tokens = {TOKEN: {"read"}}
    first(server, [Reply(307, headers={"Location": "/graphs/crm/changes?start=now"})])
    open_source(server.url, token=TOKEN)
    assert server.routes() == ["changes", "changes", "commits"]


def test_redirects_that_loop_or_drop_tls_are_refused(steps, server, tmp_path):
    paths = certificate(tmp_path)
    with StandIn(steps, tls=paths) as secure:
        redirect(secure, server.url)
        with pytest.raises(UsageError, match="not encrypted"):
            open_source(secure.url, ca_file=str(paths[0]))
        assert not server.requests
    redirect(server, server.url)
    with pytest.raises(UsageError, match="redirects more than"):
        open_source(server.url)


BUSY = {"error": "busy", "resource_limit": {"resource": "stream_export_slots", "limit": 1, "actual": 2}}
PASSING = {
    "429": Reply(429),
    "500": Reply(500, {"error": "storage"}),
    "502 from a proxy": Reply(502, b"<html>Bad Gateway</html>"),
    "503": Reply(503),
    "another export is running": Reply(413, BUSY),
    "no reply": Reply(0),
    "half a reply": Reply(200, b'{"blocks": [], "cursor": "x"}', cut=9),
}


@pytest.mark.parametrize("fault", PASSING)
def test_a_passing_fault_is_retried_a_few_times(server, fault):
    first(server, [PASSING[fault]] * (http.ATTEMPTS - 1))
    source = open_source(server.url)
    server.routes()
    first(server, [PASSING[fault]] * 99)
    with pytest.raises(Unreachable, match=f"{http.ATTEMPTS} requests to {server.url}/changes failed"):
        source.head()
    assert len(server.routes()) == http.ATTEMPTS


def test_a_page_that_fails_midway_gives_no_change_twice(server):
    expected = history_events(open_source(server.url))
    server.page_rows, calls = 1, iter(range(999))
    server.tamper = lambda route, reply: Reply(200, reply.body, cut=20) if next(calls) % 2 else None
    assert history_events(open_source(server.url)) == expected


def test_retry_after_is_obeyed_up_to_a_cap(server, monkeypatch):
    waits = []
    monkeypatch.setattr(time, "sleep", waits.append)
    first(server, [Reply(429, headers={"Retry-After": after}) for after in ("3", "9999", "soon")])
    open_source(server.url)
    assert waits[:2] == [3, 10] and waits[2] < 1


def test_a_server_that_is_silent_or_absent_is_unreachable(server):
    given_up = threading.Event()

    def keep_silent(route, reply):
        given_up.wait(60)

    server.tamper = keep_silent
    with pytest.raises(Unreachable, match="ReadTimeout"):
        open_source(server.url, timeout=0.02)
    given_up.set()
    with pytest.raises(Unreachable, match="ConnectError"):
        open_source(f"http://127.0.0.1:{free_port()}/graphs/crm")


def test_a_reply_or_a_row_beyond_the_limit_halts(server, monkeypatch):
    source = open_source(server.url)
    monkeypatch.setattr(http, "MAX_REPLY_BYTES", 100_000)
    for at, read in (("changes", source.head), ("changes/baseline", source.anchor)):
        server.tamper = lambda route, _, at=at: Reply(200, b"x" * 300_000) if route == at else None
        with pytest.raises(Halt, match="more than 100,000 bytes") as error:
            read()
        assert error.value.reason is Reason.LIMIT


def test_a_lower_limit_on_pages_is_adopted(server):
    expected = history_events(open_source(server.url))
    limit = {"resource_limit": {"resource": "commit_changes_page_rows", "limit": 1}}
    server.tamper = lambda *_: Reply(413, limit) if int(server.requests[-1][1].get("limit", 1)) > 1 else None
    assert history_events(open_source(server.url)) == expected


def test_a_page_that_is_no_graph_halts(server):
    first(server, [Reply(200, b"<html>Sign in</html>")])
    with pytest.raises(Halt, match="not JSON") as error:
        open_source(server.url)
    assert error.value.reason is Reason.CORRUPT


def test_the_contract_of_a_later_release_is_learned_also_after_an_upgrade(server, caplog):
    source = open_source(server.url)
    server.later = True
    server.routes()
    source.head(), source.head()
    assert [headers["Omnigraph-Http-Api"] for *_, headers in server.requests] == [None, "0.15", "0.15"]
    assert not caplog.records

    server.later = False
    first(server, [Reply(400, {"code": "api_contract_mismatch"}, {"Omnigraph-Http-Api": "0.99"})])
    source.head()
    assert "HTTP contract 0.99" in caplog.text
    first(server, [Reply(400, {"code": "api_contract_mismatch"})])
    with pytest.raises(Halt, match="Have the proxy pass the Omnigraph-Http-Api header"):
        source.head()


def test_the_token_reaches_no_message_and_no_log(server, caplog):
    caplog.set_level(logging.DEBUG)
    first(server, [Reply(401, {"error": f"bad token {TOKEN}\nINFO forged line"})])
    attempts = [
        lambda: open_source(server.url, token=TOKEN),
        lambda: open_source(server.url, token=f"{TOKEN}\nX: y"),
        lambda: open_source(server.url.replace("//", f"//me:{TOKEN}@")),
        lambda: open_source(f"{server.url}?token={TOKEN}"),
    ]
    for attempt in attempts:
        with pytest.raises((Halt, UsageError)) as error:
            attempt()
        assert TOKEN not in str(error.value) + caplog.text and "\n" not in str(error.value)


def test_an_address_without_a_graph_is_a_usage_error(server):
    with pytest.raises(UsageError, match="names no graph"):
        open_source(server.origin)


def test_a_server_on_loopback_is_not_reached_through_a_proxy(server, steps, monkeypatch):
    with StandIn(steps) as proxy:
        for name in ("http_proxy", "HTTP_PROXY"):
            monkeypatch.setenv(name, proxy.origin)
        for name in ("no_proxy", "NO_PROXY"):
            monkeypatch.delenv(name, raising=False)
        open_source(server.url, token=TOKEN)
        assert not proxy.requests
