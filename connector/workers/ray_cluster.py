"""Workers on an existing Ray cluster. Each job is one Ray task, which `ray_driver.py` submits."""

import logging
import os
import pickle
import selectors
import threading
import time
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from dataclasses import dataclass, field
from importlib.util import find_spec
from itertools import count

from ...store.errors import OmnifeedError, UsageError
from ..settings.model import Settings
from ..settings.values import split_address
from ..version import VERSION
from .channel import BROKEN, WORKER_ENVIRONMENT, Child
from .credentials import Credentials
from .worker import Job, Outcome, T, WorkerLost, WorkerRefused, WorkersUnreachable, perform

log = logging.getLogger("omnifeed")

_CONNECT_SECONDS = 60.0
_SILENT_SECONDS = 20.0  # Without a heartbeat for that long, the cluster counts as lost.
_EXIT_SECONDS = 3.0
_NODES_AT_ONCE = 32
# Under `ray://`, the head forks a server for each client. Now and then that crashes in gRPC.
_SERVER_CRASHED = "Starting Ray client server failed"


def require_usable(settings: Settings) -> None:
    """Refuses what no cluster could make work. It does not connect."""
    if find_spec("ray") is None:
        raise UsageError("ray.address needs the package ray. Run `pip install 'omnifeed[ray]'`.")
    # On another machine, a worker would take a missing table for a dropped one.
    if settings.snapshot.shards > 1 and "://" not in settings.uri:
        raise UsageError(
            f"Workers on Ray cannot read their shards from {settings.uri}, which is on this machine. "
            "Follow a source in object storage, or remove ray.address or snapshot.shards."
        )


class RayCluster:
    """It connects when the first job comes, and again after the cluster was lost. So small commits never wait for it."""

    def __init__(self, settings: Settings) -> None:
        require_usable(settings)
        self._settings, self._lock = settings, threading.Lock()
        self._connection: _Connection | None = None
        self._closed = False

    def connect(self) -> Mapping[str, float]:
        """The number of CPUs of each node that has any, by its id."""
        return self._connected().nodes

    def run(self, job: Job[T], timeout: float, node: str | None = None) -> Outcome[T]:
        # Secrets travel as an argument, which Ray neither logs nor shows. It is apart from the job so that it stays
        # small, since Ray may spill a large argument to disk.
        context = pickle.dumps((self._settings, Credentials.of_this_process()))
        match self._connected().call((VERSION, context, pickle.dumps(job, protocol=5)), timeout, node):
            case ("refused", found):
                raise WorkerRefused(
                    f"The Ray node {found}, and this connector is omnifeed {VERSION}. "
                    "Install the connector's version on every node of the cluster."
                )
            case ("lost", cause):
                raise WorkerLost(f"A worker on Ray was lost ({cause}).")
            case outcome:
                assert isinstance(outcome, bytes)
                return pickle.loads(outcome)

    def try_everywhere(self, job: Job[object], timeout: float) -> Mapping[str, float]:
        """Runs the job on each node that has CPUs, however busy they are, and raises its first error."""
        nodes = self.connect()
        with ThreadPoolExecutor(_NODES_AT_ONCE, "reader") as threads:
            for outcome in threads.map(lambda node: self.run(job, timeout, node), nodes):
                if isinstance(error := outcome.result, Exception):
                    raise _on_a_node(error)
        return nodes

    def close(self) -> None:
        with self._lock:
            self._closed, connection = True, self._connection
        if connection:
            connection.end("the connector has closed the connection")

    def _connected(self, attempts: int = 3) -> "_Connection":
        with self._lock:
            if self._closed:
                raise WorkersUnreachable("The connector has closed its connection to Ray.")
            if self._connection is None or self._connection.failure:
                self._connection = _Connection(self._settings.ray.address or "")
            connection = self._connection
        connection.answered.wait()
        if not connection.failure:
            return connection
        if _SERVER_CRASHED in connection.failure and attempts > 1:
            return self._connected(attempts - 1)
        raise WorkersUnreachable(connection.failure)


def perform_pickled(context: bytes, job: bytes) -> bytes:
    """The entry point on a node, which is known to have the connector's version."""
    settings, credentials = pickle.loads(context)
    credentials.install()
    return pickle.dumps(perform(settings, pickle.loads(job)), protocol=5)


@dataclass
class _Call:
    result: Future[object] = field(default_factory=Future)
    since: float = field(default_factory=time.monotonic)  # When its timeout began.


class _Connection:
    """One driver process. Once it has failed, so does every call."""

    def __init__(self, address: str) -> None:
        self._address, self._numbers = address, count()
        self.nodes: Mapping[str, float] = {}
        self.failure: str | None = None
        self.answered = threading.Event()  # Set by the first heartbeat, or by a failure.
        self._calls: dict[int, _Call] = {}
        self._lock, self._sending = threading.Lock(), threading.RLock()
        # Ray reads its token from the environment: RAY_AUTH_TOKEN, or the file that RAY_AUTH_TOKEN_PATH names.
        self._driver = Child(f"{__package__}.ray_driver", WORKER_ENVIRONMENT | os.environ, quiet=True)
        self._send((address, *split_address(address.removeprefix("ray://"))))
        threading.Thread(target=self._listen, name="ray", daemon=True).start()

    def call(self, arguments: tuple[object, ...], timeout: float, node: str | None) -> object:
        with self._sending:  # Tasks reach Ray in the order of their numbers, which `_finish` relies on.
            with self._lock:
                if self.failure:
                    raise WorkersUnreachable(self.failure)
                number = next(self._numbers)
                call = self._calls[number] = _Call()
            self._send((number, arguments, node))
        while not wait([call.result], call.since + timeout - time.monotonic()).done:
            with self._lock:
                is_late = time.monotonic() >= call.since + timeout and self._calls.pop(number, None)
            if is_late:
                self._send((number, None, None))
                raise WorkerLost(
                    f"A task on Ray did not answer within {timeout:.0f} s, and was ended. "
                    "Check with `ray status` that the cluster has free CPUs."
                )
        return call.result.result()

    def end(self, cause: str) -> None:
        advice = "Check the cluster, and ray.address."
        if not (self.answered.is_set() or self._address.startswith("ray://")):
            advice += " From a machine that is not one of its nodes, use ray://host:10001."
        if not self.answered.is_set():  # Ray reports a wrong token as a failure to connect.
            advice += (
                " If it asks for a token, set RAY_AUTH_MODE=token, and RAY_AUTH_TOKEN or RAY_AUTH_TOKEN_PATH."
            )
        with self._lock:
            if self.failure:
                return
            self.failure = f"Cannot reach the Ray cluster at {self._address} ({cause}). {advice}"
            calls, self._calls = self._calls, {}
        self.answered.set()
        for call in calls.values():
            call.result.set_exception(WorkersUnreachable(self.failure))
        self._driver.end(_EXIT_SECONDS)

    def _send(self, request: tuple[object, ...]) -> None:
        with self._sending, suppress(*BROKEN):  # `_listen` finds out why, and fails the call.
            self._driver.channel.send(request)

    def _listen(self) -> None:
        channel, patience = self._driver.channel, _CONNECT_SECONDS
        try:
            with selectors.PollSelector() as selector:
                selector.register(channel.connection, selectors.EVENT_READ)
                while selector.select(patience):
                    number, value = channel.receive()
                    if number is not None:
                        self._finish(number, value)
                    elif isinstance(value, str):
                        return self.end(value)
                    else:
                        self._heard(value)
                        patience = _SILENT_SECONDS
            self.end(f"it has not answered for {patience:.0f} s")
        except (*BROKEN, ValueError):  # `end` may have closed the socket.
            self.end("Ray has ended the connection")

    def _heard(self, nodes: Mapping[str, float]) -> None:
        self.nodes = nodes
        if not self.answered.is_set():
            log.info(
                "Connected to the Ray cluster at %s, which has %g CPUs.", self._address, sum(nodes.values())
            )
            self.answered.set()

    def _finish(self, number: int, result: object) -> None:
        with self._lock:
            call = self._calls.pop(number, None)
            # In a cluster with fewer free CPUs than `workers`, a later task may have been waiting for this one's.
            for later in (other for at, other in self._calls.items() if call and at > number):
                later.since = time.monotonic()
        if call:
            call.result.set_result(result)


def _on_a_node(error: Exception) -> Exception:
    place = "On a node of the Ray cluster"
    if isinstance(error, OmnifeedError):
        return error.at(place)
    error.add_note(place)
    return error
