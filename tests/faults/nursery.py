"""Forks `omnifeed` commands from a process that has imported everything, so that a restart is cheap."""

import json
import os
import signal
import subprocess
import sys
import threading
from importlib import import_module
from pathlib import Path

from tests.support.cli import Running
from tests.support.graphs import CHECKOUT
from tests.support.processes import wait_until


class Nursery:
    """Its children end with it, however it ends."""

    def __enter__(self):
        self._lock = threading.Lock()
        self._process = subprocess.Popen(
            [sys.executable, "-W", "ignore:lance is not fork-safe", "-m", __name__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            cwd=CHECKOUT,
            env=os.environ | {"LANCE_LOG": "error,off", "OPENBLAS_NUM_THREADS": "1"},
            text=True,
            process_group=0,
        )
        return self

    def __exit__(self, *_):
        self._process.communicate()

    def ask(self, **request):
        with self._lock:
            print(json.dumps(request), file=self._process.stdin, flush=True)
            return json.loads(self._process.stdout.readline())


class Forked(Running):
    """`sabotage` names a function of tests/faults/sabotage.py, which runs in the child first.

    The command `subscriber` is not omnifeed's, but tests/faults/subscriber.py.
    """

    def __init__(self, nursery, arguments, log: Path, port=None, sabotage=None):
        self._name, self._log, self._log_start, self.port = f"omnifeed {arguments[0]}", log, 0, port
        log.touch()
        self.process = _Child(nursery, nursery.ask(run=arguments, log=str(log), sabotage=sabotage))

    def kill(self):
        self.process.send_signal(signal.SIGKILL)
        self.wait()

    def wait(self, timeout=120):
        """Its exit status."""
        try:
            wait_until(lambda: self.process.poll() is not None, f"{self._name} to end", timeout, 0.015)
        except TimeoutError as error:
            raise TimeoutError(f"{error}\n{self.output()[-4000:]}") from None
        return self.process.returncode


class Installed(Running):
    """A command of another installation, such as an older release."""

    def wait(self, timeout=120):
        return self.process.wait(timeout)


class _Child:
    """The part of `Popen` that a `Server` uses."""

    def __init__(self, nursery, pid):
        self._nursery, self.pid, self.returncode = nursery, pid, None

    def poll(self):
        self.send_signal(0)
        return self.returncode

    def send_signal(self, number):
        if self.returncode is None:
            self.returncode = self._nursery.ask(pid=self.pid, signal=number)


def _serve():
    """Returns only in a child, with the request that made it."""
    statuses = {}
    for line in sys.stdin:
        request = json.loads(line)
        if "run" in request:
            answer = os.fork()
            if answer == 0:
                return request
            statuses[answer] = None
        else:
            pid = request["pid"]
            if statuses[pid] is None:  # Not reaped, so the id is still this child's.
                os.kill(pid, request["signal"])
                ended, status = os.waitpid(pid, os.WNOHANG)
                statuses[pid] = os.waitstatus_to_exitcode(status) if ended else None
            answer = statuses[pid]
        print(json.dumps(answer), flush=True)
    for pid, status in statuses.items():
        if status is None:
            os.kill(pid, signal.SIGKILL)
    os._exit(0)


def _main():
    import gc

    from omnifeed.connector.cli.main import main
    from omnifeed.connector.state.codec import validator
    from tests.faults import sabotage, subscriber

    for module in ("cli.run", "cli.reset", "cli.verify"):
        import_module(f"omnifeed.connector.{module}")
    for module in ("omnifeed.store.graph.graph", "pyarrow.dataset", "pyarrow.acero", "numpy.ma"):
        import_module(module)
    validator()
    gc.freeze()
    request = _serve()
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    log = os.open(request["log"], os.O_WRONLY | os.O_APPEND)
    os.dup2(log, 1)
    os.dup2(log, 2)
    if request["sabotage"]:
        getattr(sabotage, request["sabotage"])()
    sys.argv = ["omnifeed", *request["run"]]
    if sys.argv[1] == "subscriber":
        subscriber.follow(**json.loads(sys.argv[2]))
    else:
        main()


if __name__ == "__main__":
    _main()
