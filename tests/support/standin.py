"""A stand-in for `omnigraph-server` on loopback. tests/store/server/test_standin.py holds it to the real one.

    with StandIn(recorded(Recording("basics", tmp_path))) as server:
        server.visible = 3          # main is at its third commit
        open_source(server.url)

With `later=True` it speaks as upstream documents release 0.15, which no recording confirms.
"""

import base64
import hashlib
import json
import ssl
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, parse_qsl, unquote, urlsplit

from tests.support.graphs import _respell
from tests.support.standin_graphs import export_of
from tests.support.tools import program

_CONTRACT = "Omnigraph-Http-Api"
_LATER_NAMES = {"manifest_version": "graph_manifest_version", "manifest_branch": "graph_branch"}


class Reply(Exception):
    """`cut` closes the connection after that many bytes of the body; a status of 0 sends nothing at all."""

    def __init__(self, status, body=b"", headers=None, cut=None):
        self.status, self.headers, self.cut = status, dict(headers or {}), cut
        self.body = body if isinstance(body, bytes) else _json(body)
        self.headers.setdefault("Content-Type", "application/json")


def _json(value):
    return json.dumps(value, ensure_ascii=False, separators=(",", ":")).encode()


def _error(status, code, message, **more):
    return Reply(status, {"error": message, **({"code": code} if code else {}), **more})


def digest(text):
    return base64.urlsafe_b64encode(hashlib.sha256(text.encode()).digest()).rstrip(b"=").decode()


def certificate(folder, host="127.0.0.1"):
    """The paths of a new self-signed certificate and of its key."""
    paths = folder / f"{host}.pem", folder / f"{host}.key"
    command = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -days 2 -subj /CN=test"
    more = ["-addext", f"subjectAltName=IP:{host}", "-addext", "keyUsage=digitalSignature,keyCertSign"]
    subprocess.run(
        [program("openssl"), *command.split(), *more, "-out", paths[0], "-keyout", paths[1]],
        check=True,
        capture_output=True,
    )
    return paths


class StandIn:
    """Serves `steps` as the main branch of the graph `crm`. Its attributes may be changed as it runs.

    - `branches`, `witnesses`: more branches, and the life of each.
    - `unfinished`: {branch: "branch_deleted" or "branch_not_ready"}, the 409 of release 0.17.
    - `export_slot`: a lock that is held until a baseline has been sent.
    - `visible`: how many of main's commits exist so far; None for all.
    - `tokens`: {bearer token: its permissions}; None for an open server.
    - `page_rows`: the most changes in a page, whatever the request's limit.
    - `opaque`: cursors that a client cannot look into.
    - `starts_after_refusal`: whether the feed can start after a commit that it refuses.
    - `tamper(route, reply)`: may return another `Reply` to send.
    - `requests`: each one's (route, parameters, headers).
    """

    def __init__(self, steps, later=False, tls=None):
        self.branches, self.witnesses = {"main": steps}, {}
        self.later, self.visible, self.tokens, self.page_rows = later, None, None, 8192
        self.opaque, self.starts_after_refusal, self.tamper = False, True, None
        self.requests, self.unfinished, self.export_slot = [], {}, threading.Lock()
        self._http = _Http(("127.0.0.1", 0), _Handler)
        self._http.standin = self
        if tls:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(*tls)
            self._http.socket = context.wrap_socket(self._http.socket, server_side=True)
        self.origin = f"{'https' if tls else 'http'}://127.0.0.1:{self._http.server_port}"
        self.url = f"{self.origin}/graphs/crm"
        threading.Thread(target=self._http.serve_forever, args=(0.01,), daemon=True).start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._http.shutdown()
        self._http.server_close()

    def routes(self):
        """The routes asked for since the last call."""
        asked, self.requests = self.requests, []
        return [route for route, *_ in asked]

    def answer(self, target, headers, body):
        url = urlsplit(target)
        route, params = url.path.removeprefix("/graphs/crm/"), dict(parse_qsl(url.query)) | (body or {})
        if "type" in params and body is None:
            params["type"] = parse_qs(url.query)["type"]
        self.requests.append((route, params, headers))
        try:
            reply = self._route(route, params, headers, posted=body is not None)
        except Reply as error:
            reply = error
        if self.later:
            reply.headers[_CONTRACT] = "0.15"
        return (self.tamper and self.tamper(route, reply)) or reply

    def _route(self, route, params, headers, posted):
        if route == "/healthz":
            return Reply(200, {"status": "ok", "version": "0.10.0", "internal_schema_version": 6})
        self._admit(headers, "export" if posted else "read")
        if route.startswith("/"):
            raise _error(404, "not_found", f"graph '{[*route.split('/'), '', ''][2]}' not found")
        branch = params.get("branch", "main")
        if branch not in self.branches:
            raise _error(404, "not_found", f"branch '{branch}' not found")
        self._refuse_if_unfinished(branch)
        steps = self.branches[branch][: self.visible if branch == "main" else None]
        match route.split("/"), posted:
            case ["schema"], False:
                return Reply(200, {"schema_source": steps[-1].schema})
            case ["branches"], False:
                return Reply(200, {"branches": sorted(self.branches)})
            case ["snapshot"], False:
                return Reply(200, self._snapshot(steps[-1]))
            case ["commits"], False:
                return Reply(200, self._commits(steps, params))
            case ["commits", id], False:
                return Reply(200, self._commit(self._find(id)))
            case ["commits", id, "changes"], False:
                return Reply(200, self._one_commit(self._find(id), params))
            case ["changes"], False:
                return Reply(200, self._feed(branch, steps, params))
            case ["changes", "baseline"], True:
                return self._baseline(branch, steps, params)
        raise Reply(404)

    def _admit(self, headers, permission):
        token = headers.get("Authorization", "").removeprefix("Bearer ")
        if self.tokens is not None and token not in self.tokens:
            raise _error(401, "unauthorized", "invalid bearer token" if token else "missing bearer token")
        if self.later and headers.get(_CONTRACT) != "0.15":
            raise _error(400, "api_contract_mismatch", "unsupported HTTP contract")
        if self.tokens is not None and permission not in self.tokens[token]:
            raise _error(403, "forbidden", "denied by the policy")

    def _refuse_if_unfinished(self, branch):
        if code := self.unfinished.get(branch):
            raise _error(409, code, f"branch '{branch}' cannot be read")

    def _commits(self, steps, params):
        newest = steps[::-1]
        if not (self.later and params.keys() & {"limit", "page_token"}):
            return {"commits": [self._commit(step) for step in newest]}
        limit, ids = int(params.get("limit", 100)), [step.id for step in newest]
        head, _, following = params.get("page_token", f"{ids[0]} {ids[0]}").partition(" ")
        if not 1 <= limit <= 1000 or following not in ids:
            raise _error(400, "bad_request", "invalid limit or page token")
        start = ids.index(following)
        more = {"next_page_token": f"{head} {ids[start + limit]}"} if start + limit < len(ids) else {}
        commits = [self._commit(step) for step in newest[start : start + limit]]
        return {"commits": commits, "head_commit_id": head, **more}

    def _find(self, id):
        for step in (step for steps in self.branches.values() for step in steps):
            if step.id == unquote(id):
                self._refuse_if_unfinished(step.commit["manifest_branch"])
                return step
        raise _error(404, "not_found", f"commit '{id}' not found")

    def _commit(self, step):
        names = _LATER_NAMES if self.later else {}
        return {names.get(name, name): value for name, value in step.commit.items()}

    def _snapshot(self, step):
        tables = sorted(step.tables.items())
        if not self.later:
            return {"tables": [{"table_key": key, "table_path": path} for key, path in tables]}
        keys = ("entity_kind", "type_name", "dataset_path")
        return {"datasets": [dict(zip(keys, (*key.split(":"), path), strict=True)) for key, path in tables]}

    def _feed(self, branch, steps, params):
        limit, ids = self._limit(params), [step.id for step in steps]
        scope = self._scope(branch, steps, params)
        skip, cut = 0, ids[-1]
        if token := params.get("cursor") or params.get("page_token"):
            fields = self._decode(token, scope)
            after, skip, cut = fields["after_commit_id"], fields.get("skip", 0), fields.get("cut", cut)
        else:
            start = params.get("start", "now")
            after = {"now": ids[-1], "beginning": ids[0]}.get(start) or start.removeprefix("after:")
        if after not in ids:
            raise _error(
                400, "bad_request", "change cursor rejected: not on this branch's first-parent chain"
            )
        following = steps[ids.index(after) + 1 : ids.index(cut) + 1]
        if (
            following
            and "start" in params
            and not self.starts_after_refusal
            and steps[ids.index(after)].refused
        ):
            raise self._refusal(steps[ids.index(after)], None)
        blocks = []
        for step in following[:128]:
            if limit == 0 or (blocks and (step.gone or step.refused)):
                break
            changes = self._changes(step, params, params.get("cursor"))[skip:]
            blocks.append({"cause": _cause(step), "changes": self._spell(step, changes[:limit])})
            if len(changes) > limit:
                fields = {"after_commit_id": after, "skip": skip + limit, "cut": cut}
                return {"blocks": blocks, "next_page_token": self._encode(scope | fields)}
            after, skip, limit = step.id, 0, limit - len(changes)
        cursor = self._encode(scope | {"after_commit_id": after})
        return {"blocks": blocks, "cursor": cursor, "caught_up": after == ids[-1]}

    def _one_commit(self, step, params):
        if step.commit["parent_commit_id"] is None:
            message = f"commit '{step.id}' has no first parent; bootstrap from an exact baseline"
            refusal = {"reason": "parentless_commit", "graph_commit_id": step.id}
            raise _error(409, "conflict", message, change_diff_refusal=refusal)
        start = int(params.get("page_token", 0))
        end, changes = start + self._limit(params), self._changes(step, params, None)
        more = {"next_page_token": str(end)} if end < len(changes) else {}
        return {"cause": _cause(step), "changes": self._spell(step, changes[start:end]), **more}

    def _limit(self, params):
        limit = int(params.get("limit", 1000))
        if limit > 8192:
            resource = {"resource": "commit_changes_page_rows", "limit": 8192, "actual": limit}
            message = f"resource limit exceeded for commit_changes_page_rows: actual {limit}, limit 8192"
            raise _error(413, "bad_request", message, resource_limit=resource)
        return min(limit, self.page_rows)

    def _changes(self, step, params, cursor):
        if step.gone or step.refused:
            raise self._refusal(step, cursor)
        kind, names = params.get("kind"), params.get("type")
        changes = [
            c for c in step.changes if kind in (None, c["kind"]) and (not names or c["type"]["name"] in names)
        ]
        if step.fails and changes:
            raise _error(500, "internal", "internal error")
        return changes

    def _refusal(self, step, cursor):
        if step.gone:
            gap = {**({"cursor": cursor} if cursor else {}), "first_unreadable_commit_id": step.id}
            return _error(410, None, f"change feed gap at commit '{step.id}'", change_feed_gap=gap)
        message = f"entity changes for commit '{step.id}' cross an unprovable schema boundary"
        refusal = {"reason": "schema_boundary", "graph_commit_id": step.id, "type_name": step.refused}
        return _error(409, "conflict", f"{message} at type '{step.refused}'", change_diff_refusal=refusal)

    def _baseline(self, branch, steps, params):
        names = params.get("type")
        rows = [row for row in export_of(steps) if not names or (row.get("edge") or row["type"]) in names]
        if self.later:
            rows = [self._later_line(steps[-1], row) for row in rows]
        cursor = self._encode(self._scope(branch, steps, params) | {"after_commit_id": steps[-1].id})
        rows.append({"baseline": {"snapshot_commit_id": steps[-1].id, "resume_cursor": cursor}})
        body = b"".join(_json(row) + b"\n" for row in rows)
        return Reply(200, body, {"Content-Type": "application/x-ndjson; charset=utf-8"})

    def _later_line(self, step, row):
        data = _later_values(step, row.get("edge") or row["type"], row["data"])
        return row | {"id": data.pop("id"), "data": {k: v for k, v in data.items() if v is not None}}

    def _spell(self, step, changes):
        def later(change, side):
            return change[side] | {
                "properties": _later_values(step, change["type"]["name"], change[side]["properties"])
            }

        if not self.later:
            return changes
        return [c | {side: later(c, side) for side in ("before", "after") if side in c} for c in changes]

    def _scope(self, branch, steps, params):
        return {
            "genesis_commit_id": steps[0].id,
            "branch_witness": self.witnesses.get(branch) or digest(f"branch:{branch}"),
            "filter_digest": digest(f"{params.get('kind')} {params.get('type')}"),
        }

    def _encode(self, fields):
        payload = _json(fields)
        token = base64.urlsafe_b64encode(payload + hashlib.sha256(payload).digest()).rstrip(b"=").decode()
        return token[::-1] if self.opaque else token

    def _decode(self, token, scope):
        try:
            fields = json.loads(
                base64.urlsafe_b64decode((token[::-1] if self.opaque else token) + "==")[:-32]
            )
        except ValueError:
            raise _error(400, "bad_request", "change cursor rejected: invalid change feed cursor") from None
        for name, what in zip(scope, ("graph history", "branch incarnation", "filter scope"), strict=True):
            if fields[name] != scope[name]:
                message = (
                    f"change cursor rejected: change feed continuation was minted for a different {what}"
                )
                raise _error(400, "bad_request", message)
        return fields


def _later_values(step, type, values):
    return {name: _respell(step.scalars.get((type, name)), value) for name, value in values.items()}


def _cause(step):
    commit = step.commit
    cause = {
        name: commit[name]
        for name in ("graph_commit_id", "parent_commit_id", "merged_parent_commit_id", "actor_id")
    }
    cause |= {"authored_branch": commit["manifest_branch"] or "main", "authored_at": commit["created_at"]}
    return {name: value for name, value in cause.items() if value is not None}


class _Http(ThreadingHTTPServer):
    block_on_close = False

    def handle_error(self, request, client_address):
        if not isinstance(sys.exc_info()[1], OSError):  # A client may hang up, or distrust us.
            super().handle_error(request, client_address)


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        self._send(self.server.standin.answer(self.path, self.headers, None))

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        reply = self.server.standin.answer(self.path, self.headers, body)
        with self.server.standin.export_slot:
            self._send(reply)

    def _send(self, reply):
        self.close_connection = reply.status == 0 or reply.cut is not None
        if reply.status:
            self.send_response(reply.status)
            for name, value in (reply.headers | {"Content-Length": len(reply.body)}).items():
                self.send_header(name, str(value))
            self.end_headers()
            self.wfile.write(reply.body[: reply.cut])

    def log_message(self, *_):
        pass
