"""Serves /metrics, /healthz and /readyz."""

from __future__ import annotations

import logging
import socket
import socketserver
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler
from typing import Any

from ...store.errors import UsageError
from ..settings.model import MetricsSettings
from ..settings.values import split_address
from .metrics import Metrics

log = logging.getLogger("omnifeed")


@contextmanager
def serving(settings: MetricsSettings, metrics: Metrics, unready: Callable[[], str | None]) -> Iterator[None]:
    """`unready` gives the reason why the connector is not ready, if it is not."""
    server = _listen(settings, _handler(metrics, unready))
    if server is None:
        yield
        return
    threading.Thread(target=server.serve_forever, args=(1,), name="http", daemon=True).start()
    try:
        yield
    finally:
        with suppress(OSError):  # On Linux this wakes the thread, which otherwise looks up once a second.
            server.socket.shutdown(socket.SHUT_RDWR)
        server.shutdown()
        server.server_close()


def _listen(
    settings: MetricsSettings, handler: type[BaseHTTPRequestHandler]
) -> socketserver.TCPServer | None:
    if settings.listen is None:
        return None
    host, port = split_address(settings.listen)

    class Server(socketserver.ThreadingTCPServer):
        address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        allow_reuse_address = daemon_threads = True

        def handle_error(self, request: Any, client_address: Any) -> None:
            log.debug("A request from %s failed.", client_address, exc_info=True)

    try:
        return Server((host, port), handler)
    except OSError as error:
        problem = f"Cannot serve metrics on {settings.listen}: {error.strerror}. Set metrics.listen to a free address, or null."
        if "listen" in settings.model_fields_set:
            raise UsageError(problem) from error
        # This is only the default address, which another connector may be using.
        log.warning("%s Continuing without metrics.", problem)
        return None


def _handler(metrics: Metrics, unready: Callable[[], str | None]) -> type[BaseHTTPRequestHandler]:
    class Handler(BaseHTTPRequestHandler):
        timeout = 10

        def do_GET(self) -> None:
            match self.path.partition("?")[0].rstrip("/"):
                case "/metrics":
                    self._reply(200, metrics.text(), "text/plain; version=0.0.4; charset=utf-8")
                case "/healthz":
                    self._reply(200, b"ok\n")
                case "/readyz":
                    reason = unready()
                    self._reply(503 if reason else 200, f"{reason or 'ok'}\n".encode())
                case _:
                    self._reply(404, b"Try /metrics, /healthz or /readyz.\n")

        def _reply(self, status: int, body: bytes, content_type: str = "text/plain; charset=utf-8") -> None:
            self.send_response(status)
            self.send_header("Content-Type", content_type)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, format: str, *args: Any) -> None:
            """Requests are not logged, since probes come every few seconds."""

    return Handler
