"""The stand-in gives the real server's recorded replies, so tests against it mean something."""

import json

import httpx

from omnifeed.store.server.replies import peek_cursor
from tests.support.graphs import lines
from tests.support.standin import StandIn
from tests.support.standin_graphs import EXCHANGES, exchanged

_TOKENS = ("cursor", "next_page_token", "resume_cursor")


def plain(value, tokens):
    """The reply with each token replaced by what a client can see in it. Collects the tokens."""
    if isinstance(value, list):
        return [plain(item, tokens) for item in value]
    if not isinstance(value, dict):
        return value
    seen = {}
    for name, item in value.items():
        if name in _TOKENS:
            tokens.append(item)
            seen[name] = [peek_cursor(item, field) for field in ("after_commit_id", "branch_witness")]
            assert all(seen[name])
        else:
            seen[name] = plain(item, tokens)
    return seen


def test_the_stand_in_repeats_every_recorded_exchange():
    steps, ours = exchanged(), {}
    with StandIn(steps) as server, httpx.Client(trust_env=False) as client:
        server.visible = 5
        for exchange in EXCHANGES:
            what, target, expected = exchange["what"], exchange["target"], exchange["response"]
            if what == "the commits before a schema change":
                server.visible = None
            steps[5].gone = what == "after cleanup"
            if what == "no token":
                server.tokens = {"secret": {"read"}}
            for theirs, token in ours.items():
                target = target.replace(theirs, token)
            headers = {} if what == "no token" else {"Authorization": "Bearer secret"}

            reply = client.request(
                exchange["method"], server.origin + target, json=exchange["request"], headers=headers
            )

            assert reply.status_code == exchange["status"], what
            assert reply.headers["Content-Type"] == exchange["content_type"], what
            got = lines(reply.text) if what == "baseline" else json.loads(reply.text)
            if what == "baseline":
                expected = lines(expected)
            elif what == "snapshot":  # The stand-in has no versions or counts, and omnifeed reads none.
                keys = ("table_key", "table_path")
                expected = {"tables": [{key: table[key] for key in keys} for table in expected["tables"]]}
            elif reply.status_code == 403:  # The wording depends on the policy.
                expected = expected | {"error": got["error"]}
            recorded, minted = [], []
            assert plain(got, minted) == plain(expected, recorded), what
            ours.update(zip(recorded, minted, strict=True))
    assert len(EXCHANGES) == 28
