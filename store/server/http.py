"""Requests to one graph of a server: the token, TLS, redirects, retries and the limits on replies."""

from __future__ import annotations

import copy
import functools
import ipaddress
import logging
import re
import ssl
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar
from urllib.parse import quote

import httpx
import tenacity

from ..errors import Halt, OmnifeedError, Reason, Unreachable, UsageError
from ..login import Login, as_login
from .replies import ErrorReply, parse_graph_list, parse_problem

MAX_REPLY_BYTES = 256 << 20
ATTEMPTS = 5
FIRST_WAIT = 0.2
_LONGEST_WAIT = 10.0
_MAX_REDIRECTS = 5
_MAX_PROBLEM_BYTES = 1 << 20
# Release 0.17.0 answers 404 to a token that has no permission at all.
_TOKEN_REFUSALS = (401, 403, 404)

# From release 0.12 a server refuses a request that does not name the server's own HTTP contract.
_CONTRACT_HEADER = "Omnigraph-Http-Api"
_KNOWN_CONTRACTS = ("0.12", "0.13", "0.14", "0.15")
_CONTRACTS_WITHOUT_COMMIT_PAGES = (None, "0.12", "0.13")

T = TypeVar("T")
log = logging.getLogger(__name__)


class RequestRejected(Halt):
    """An error reply that a retry would not change. `problem` holds its details."""

    def __init__(self, message: str, problem: ErrorReply) -> None:
        super().__init__(Reason.LIMIT if problem.status == 413 else Reason.CORRUPT, message)
        self.problem = problem


class Failed(Unreachable):
    """The server is reachable, but answered every attempt with an internal error."""


class BranchNotReady(Unreachable):
    """The creation of the branch has begun, and has not finished."""


class Retryable(Exception):
    """This attempt failed, and another may succeed. `wait` is the server's `Retry-After`, in seconds."""

    def __init__(self, cause: str, status: int = 0, wait: float = 0.0) -> None:
        super().__init__(cause)
        self.status, self.wait = status, wait


class Client:
    """An HTTP client for one graph.

    `opened` is set after the first successful read. From then on, an untrusted certificate counts as an
    outage and not as a mistake in the settings.
    """

    def __init__(
        self, root: str, token: str | Login[str | None] | None, ca_file: str | None, timeout: float
    ) -> None:
        self._url = _check_url(root)
        self.root = root
        self.opened = False
        self._login: Login[str | None] = as_login(token)
        _check_token(self._login.value)
        self._contract: str | None = None
        self._http = httpx.Client(
            verify=_trust(ca_file),
            timeout=timeout,
            trust_env=not _is_loopback(self._url.host),  # A sidecar's token must not go to a proxy.
            headers={"User-Agent": "omnifeed"},
        )
        weakref.finalize(self, self._http.close)
        self._attempts: int | None = None
        self._owner: Client | None = None  # Whose connections it uses.

    def list_graphs(self) -> list[str]:
        """The ids of all the server's graphs."""
        server = self._sharing(self.root.rpartition("/graphs/")[0])
        try:
            ids = parse_graph_list(server.get("graphs"))
        except Halt as halt:
            if halt.reason is not Reason.DENIED:
                raise
            raise Halt(
                Reason.DENIED,
                f"{server.root} refused to list its graphs, which a `*` needs. Set source.token to a valid token, "
                "and grant `graph_list` to its actor in the server's policy.",
            ) from None
        self._contract, self.opened = server._contract, True
        return ids

    def for_graph(self, id: str) -> Client:
        """For one of many graphs. It tries each request only twice, since the others must not wait for it."""
        client = self._sharing(f"{self.root.rpartition('/')[0]}/{quote(id, safe='')}")
        client._attempts = 2
        return client

    def _sharing(self, root: str) -> Client:
        client = copy.copy(self)
        client.root, client._owner = root, self
        return client

    @property
    def _token(self) -> str | None:
        return _check_token(self._login.value)

    @property
    def pages_commits(self) -> bool:
        """Whether the server can page its list of commits. This is known after the first request."""
        return self._contract not in _CONTRACTS_WITHOUT_COMMIT_PAGES

    def get(self, route: str, params: Mapping[str, Any] | None = None) -> bytes:
        return self._retry(route, lambda: self._exchange(route, params, None, self._whole))

    def download(self, route: str, body: Mapping[str, Any], read: Callable[[Iterator[bytes]], T]) -> T:
        """Posts `body` and hands the reply to `read` as it arrives, from its start on each attempt."""
        return self._retry(route, lambda: self._exchange(route, None, body, read))

    def _retry(self, route: str, attempt: Callable[[], T]) -> T:
        attempts = self._attempts or ATTEMPTS
        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception_type(Retryable),
            stop=tenacity.stop_after_attempt(attempts),
            wait=_wait,
            reraise=True,
        )
        try:
            return retrying(attempt)
        except Retryable as error:
            summary = f"{attempts} requests to {self.root}/{route} failed, the last with: {error}."
            if error.status == 500:
                raise Failed(f"{summary} Look in the server's log.") from None
            raise Unreachable(f"{summary} Check the server and the address, and try again.") from None

    def _exchange(
        self,
        route: str,
        params: Mapping[str, Any] | None,
        body: Mapping[str, Any] | None,
        read: Callable[[Iterator[bytes]], T],
    ) -> T:
        url = httpx.URL(f"{self.root}/{route}", params=params)
        method = "GET" if body is None else "POST"
        try:
            # The first request, its redirects, and one to learn the contract.
            for _ in range(_MAX_REDIRECTS + 2):
                token, headers = self._login.value, self._headers(url)
                with self._http.stream(method, url, json=body, headers=headers) as reply:
                    if reply.status_code == 200:
                        return read(reply.iter_bytes())
                    self._renew_if_refused(token, reply)
                    if reply.next_request:
                        url = self._redirect(url, reply.next_request.url)
                    elif not self._adopt_contract(reply, headers.get(_CONTRACT_HEADER)):
                        raise self._error(route, url, reply, "read" if body is None else "export")
        except (httpx.RequestError, httpx.InvalidURL) as error:
            if "CERTIFICATE_VERIFY_FAILED" in str(error):
                raise (Unreachable if self.opened else UsageError)(
                    f"The certificate of {url.host} is not trusted: {error}. "
                    "If a private authority signed it, set source.ca_file."
                ) from None
            raise Retryable(self._sanitize(f"{type(error).__name__} {error}".strip())) from None
        raise UsageError(f"{self.root} redirects more than {_MAX_REDIRECTS} times. Use the final address.")

    def _renew_if_refused(self, token: str | None, reply: httpx.Response) -> None:
        if reply.status_code in _TOKEN_REFUSALS and self._login.renew(token):
            raise Retryable(f"{reply.status_code} {reply.reason_phrase}", reply.status_code)

    def _headers(self, url: httpx.URL) -> dict[str, str]:
        headers = {_CONTRACT_HEADER: self._contract} if self._contract else {}
        if self._token and self._is_same_origin(url):
            headers["Authorization"] = f"Bearer {self._token}"
        return headers

    def _is_same_origin(self, url: httpx.URL) -> bool:
        return (url.scheme, url.host, url.port) == (self._url.scheme, self._url.host, self._url.port)

    def _redirect(self, old: httpx.URL, new: httpx.URL) -> httpx.URL:
        if new.scheme not in ("https", old.scheme):
            raise UsageError(
                f"{self.root} redirects to {new.scheme}://{new.host}, which is not encrypted. "
                "Correct the proxy, or set source.uri to that address if you accept that."
            )
        return new

    def _adopt_contract(self, reply: httpx.Response, sent: str | None) -> bool:
        named = reply.headers.get(_CONTRACT_HEADER, "")
        if reply.status_code != 400 or named == sent or not re.fullmatch(r"[!-~]{1,32}", named):
            return False
        if named not in _KNOWN_CONTRACTS and named != self._contract:
            log.warning(
                "%s speaks HTTP contract %s, which this omnifeed does not know. "
                "It will continue, and halt at any reply that it cannot read.",
                self.root,
                named,
            )
        self._contract = named
        return True

    def _error(self, route: str, url: httpx.URL, reply: httpx.Response, permission: str) -> Exception:
        status = reply.status_code
        problem = _read_problem(reply)
        summary = f"{status} {self._sanitize(problem.message) or reply.reason_phrase}"
        # The server streams one export at a time, and rejects a second as exceeding a resource limit.
        if status in (408, 429) or status >= 500 or "export" in problem.resource:
            return Retryable(summary, status, _retry_after(reply))
        if problem.code == "branch_not_ready":
            return BranchNotReady(
                f"{self.root}/{route} answered {summary}. The branch is still being created, so try again. "
                "If a crash interrupted its creation, delete the branch and create it again."
            )
        if status in (401, 403):
            return self._denied(url, status, summary, permission)
        if problem.code == "api_contract_mismatch":
            advice = f"Have the proxy pass the {_CONTRACT_HEADER} header both ways."
        else:
            advice = "Check that the address is a graph of OmniGraph 0.10 or later."
        return RequestRejected(f"{self.root}/{route} answered {summary}. {advice}", problem)

    def _denied(self, url: httpx.URL, status: int, summary: str, permission: str) -> OmnifeedError:
        if not self._is_same_origin(url):
            advice = f"It redirects to {url.host}, where the token is not sent. Use that address instead"
        elif status == 403 and self._token:
            advice = f"Grant `{permission}` to the token's actor in the graph's policy, or apply one if it has none"
        else:
            advice = f"Set source.token to a valid token whose actor has `{permission}`"
        use = "a snapshot" if permission == "export" else "the change feed"
        return Halt(
            Reason.DENIED,
            f"{self.root} refused {use}, which needs the `{permission}` permission ({summary}). {advice}.",
        )

    def _sanitize(self, text: str) -> str:
        """Makes text from the server safe to log: no token, no control characters, and at most 300 characters."""
        text = text.replace(self._token, "***") if self._token else text
        return "".join(c if c.isprintable() else " " for c in text[:300]).rstrip(". ")

    def _whole(self, chunks: Iterator[bytes]) -> bytes:
        parts: list[bytes] = []
        size = 0
        for chunk in chunks:
            parts.append(chunk)
            size += len(chunk)
            check_size(size)
        return b"".join(parts)


def check_size(size: int) -> None:
    if size > MAX_REPLY_BYTES:
        raise Halt(
            Reason.LIMIT,
            f"The server sent a reply or a row of more than {MAX_REPLY_BYTES:,} bytes, which is the limit. "
            "Follow the graph's files instead.",
        )


def _wait(state: tenacity.RetryCallState) -> float:
    error = state.outcome and state.outcome.exception()
    backoff = tenacity.wait_exponential(multiplier=FIRST_WAIT) + tenacity.wait_random(0, FIRST_WAIT)
    return min(max(backoff(state), error.wait if isinstance(error, Retryable) else 0.0), _LONGEST_WAIT)


def _check_url(root: str) -> httpx.URL:
    # These errors do not quote the address, because it may contain a password.
    form = "A server's address looks like https://HOST/graphs/NAME."
    try:
        url = httpx.URL(root)
    except httpx.InvalidURL:
        raise UsageError(f"The source is not a valid address. {form}") from None
    if url.userinfo or "?" in root or "#" in root:
        raise UsageError(f"{form} Put the token in source.token and the branch in source.branch.")
    if not url.host or not re.search(r"/graphs/[^/]+$", url.path):
        raise UsageError(f"{root} names no graph. {form}")
    return url


def _check_token(token: str | None) -> str | None:
    token = (token or "").strip()  # A token read from a file ends in a line break.
    if not (token.isascii() and token.isprintable()):
        raise UsageError("source.token holds a character that no bearer token can. Check its value.")
    return token or None


def _trust(ca_file: str | None) -> ssl.SSLContext:
    if not ca_file:
        return _public_authorities()
    try:
        return ssl.create_default_context(cafile=ca_file)
    except OSError as error:
        raise UsageError(f"Cannot load source.ca_file {ca_file}: {error}. Give a PEM file.") from None


@functools.cache
def _public_authorities() -> ssl.SSLContext:
    return httpx.create_ssl_context()


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _read_problem(reply: httpx.Response) -> ErrorReply:
    data = bytearray()
    for chunk in reply.iter_bytes():
        data += chunk
        if len(data) > _MAX_PROBLEM_BYTES:
            break
    return parse_problem(reply.status_code, bytes(data))


def _retry_after(reply: httpx.Response) -> float:
    """The seconds that the server asks for. The header's other form, a date, counts as none."""
    after = reply.headers.get("Retry-After", "")
    return float(after) if after.isascii() and after.isdigit() else 0.0
