"""An HTTP proxy between two loopback ports that records requests, adds latency and injects faults.

with HttpProxy(port) as proxy:                       # clients use proxy.url
    proxy.latency = 0.02                             # seconds, before every request
    proxy.inject(Status(503), times=3)               # the next three requests
    proxy.inject(Cut(), match=r"GET .*/data/")       # a regular expression on "METHOD path?query"
    proxy.inject(Stall(5), times=None)               # every request, until proxy.heal()
    proxy.requests                                   # [Request, ...]; clear it to count afresh
"""

import http.client
import re
import threading
from contextlib import closing, suppress
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


@dataclass(frozen=True)
class Status:
    """Answer with this error and forward nothing. `code` goes into an S3 error body."""

    status: int = 503
    code: str = "SlowDown"


@dataclass(frozen=True)
class Stall:
    """Say nothing for this long, or until `heal`, then close the connection. Stall(0) just drops it."""

    seconds: float = 3600


@dataclass(frozen=True)
class Cut:
    """Promise the whole body, send this share of it, then close the connection."""

    keep: float = 0.5


Fault = Status | Stall | Cut


@dataclass
class Request:
    method: str
    path: str
    range: str | None
    fault: Fault | None
    status: int | None = None
    body_bytes: int = 0


@dataclass
class _Rule:
    fault: Fault
    match: str
    times: int | None


class HttpProxy:
    def __init__(self, upstream_port: int):
        self.latency = 0.0
        self.requests: list[Request] = []
        self._upstream_port = upstream_port
        self._rules: list[_Rule] = []
        self._lock = threading.Lock()
        self._healed = threading.Event()
        self._closed = threading.Event()
        self._server = _Server(("127.0.0.1", 0), _Handler)
        self._server.proxy = self
        self.url = f"http://127.0.0.1:{self._server.server_port}"

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *_) -> None:
        self._closed.set()
        self.heal()
        self._server.shutdown()
        self._server.server_close()

    def inject(self, fault: Fault, *, times: int | None = 1, match: str = "") -> None:
        """Of the rules that match a request and are not used up, the oldest applies."""
        with self._lock:
            self._rules.append(_Rule(fault, match, times))

    def heal(self) -> None:
        """Forget all faults and end the stalls."""
        with self._lock:
            self._rules.clear()
            self._healed.set()
            self._healed = threading.Event()

    def _admit(self, method: str, path: str, byte_range: str | None) -> tuple[Request, threading.Event]:
        with self._lock:
            request = Request(method, path, byte_range, None)
            for rule in self._rules:
                if rule.times != 0 and re.search(rule.match, f"{method} {path}"):
                    rule.times = None if rule.times is None else rule.times - 1
                    request.fault = rule.fault
                    break
            self.requests.append(request)
            return request, self._healed


class _Server(ThreadingHTTPServer):
    request_queue_size = 256
    proxy: HttpProxy


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    server: _Server

    def handle(self) -> None:
        self._upstream = http.client.HTTPConnection("127.0.0.1", self.server.proxy._upstream_port)
        # Either side may hang up at any moment: the other then sees just that.
        with closing(self._upstream), suppress(OSError, http.client.HTTPException):
            super().handle()

    def log_message(self, *_) -> None:
        pass

    def _serve(self) -> None:
        proxy = self.server.proxy
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        request, healed = proxy._admit(self.command, self.path, self.headers.get("Range"))
        if proxy._closed.wait(proxy.latency):
            self.close_connection = True
            return
        match request.fault:
            case Stall(seconds):
                healed.wait(seconds)
                self.close_connection = True
            case Status(status, code):
                error = f"<Error><Code>{code}</Code><Message>injected</Message></Error>".encode()
                self._reply(request, status, [("Content-Type", "application/xml")], error)
            case Cut() | None:
                # The Host header passes unchanged, since the request's signature covers it.
                self._upstream.request(self.command, self.path, body or None, dict(self.headers))
                response = self._upstream.getresponse()
                self._reply(request, response.status, response.getheaders(), response.read())

    def _reply(self, request: Request, status: int, headers: list[tuple[str, str]], body: bytes) -> None:
        length = str(len(body))
        if self.command == "HEAD":
            length = next((value for name, value in headers if name.lower() == "content-length"), length)
            body = b""
        if isinstance(request.fault, Cut):
            body = body[: int(len(body) * request.fault.keep)]
            self.close_connection = True
        request.status, request.body_bytes = status, len(body)
        self.send_response_only(status)
        for name, value in headers:
            if name.lower() not in ("content-length", "transfer-encoding", "connection"):
                self.send_header(name, value)
        self.send_header("Content-Length", length)
        self.end_headers()
        self.wfile.write(body)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = _serve
