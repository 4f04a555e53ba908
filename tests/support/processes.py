"""Servers as child processes on loopback that cannot outlive the tests."""

import fcntl
import os
import random
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

T = TypeVar("T")

# Below the range that the kernel gives to outgoing connections, so that a stopped server finds its
# port free when it starts again.
_PORTS = range(20000, 32000)
_reservations = open(Path(tempfile.gettempdir(), f"omnifeed-test-ports-{os.getuid()}"), "a")  # noqa: SIM115
_reserved: set[int] = set()

# Its input is a pipe that only we hold, so it ends however we end, SIGKILL included.
_WATCHDOG = "import os, sys; sys.stdin.read(); os.killpg(int(sys.argv[1]), 9)"


def free_port() -> int:
    """A free loopback port that no test process will be given again while this one lives."""
    while True:
        port = random.SystemRandom().choice(_PORTS)
        if port in _reserved:
            continue
        try:
            fcntl.lockf(_reservations, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, port)
            with socket.socket() as probe:
                probe.bind(("127.0.0.1", port))
        except OSError:
            continue
        _reserved.add(port)
        return port


def wait_until(condition: Callable[[], T], what: str, timeout: float = 60, step: float = 0.05) -> T:
    """Poll until `condition()` is true, and return its value."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"Waited {timeout:g} s for {what}.")
        time.sleep(step)
    return value


def descendants(pid: int) -> set[int]:
    """The children of a process, and theirs."""
    children: set[int] = set()
    with suppress(OSError):
        for thread in os.listdir(f"/proc/{pid}/task"):
            with suppress(OSError):
                children.update(map(int, Path(f"/proc/{pid}/task/{thread}/children").read_text().split()))
    return children.union(*map(descendants, children))


def is_running(pid: int) -> bool:
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


def signal_another_thread(pid: int, number: int) -> None:
    """Has a thread other than the main one receive the signal, as the kernel does now and then by itself."""
    for thread in sorted(map(int, os.listdir(f"/proc/{pid}/task"))):
        with suppress(OSError):  # It has ended.
            status = Path(f"/proc/{pid}/task/{thread}/status").read_text()
            blocks_none = "SigBlk:\t0000000000000000" in status
            if thread != pid and blocks_none:
                return os.kill(thread, number)
    raise AssertionError("No other thread receives signals.")


class Server:
    """A running program whose output is appended to `log`. Use it in `with`, or call `kill`."""

    def __init__(self, command: Sequence[str | Path], log: Path, env: Mapping[str, str] | None = None):
        self._name = Path(command[0]).name
        self._log = log
        with log.open("ab") as output:
            self._log_start = output.tell()
            self.process = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                env=env,
                cwd=log.parent,
                process_group=0,
            )
        self._watchdog = subprocess.Popen(
            [sys.executable, "-I", "-S", "-c", _WATCHDOG, str(self.process.pid)],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )

    def __enter__(self) -> "Server":
        return self

    def __exit__(self, *_) -> None:
        self.kill()

    def output(self) -> str:
        return self._log.read_bytes()[self._log_start :].decode(errors="replace")

    def wait_until(self, condition: Callable[[], T], what: str, timeout: float = 120) -> T:
        """As `wait_until`, but fails at once if the program ends, and shows the end of its log."""

        def alive_and_true() -> T:
            if self.process.poll() is not None:
                status = self.process.returncode
                raise RuntimeError(
                    f"{self._name} ended with {status} before {what}:\n{self.output()[-4000:]}"
                )
            return condition()

        try:
            return wait_until(alive_and_true, what, timeout)
        except TimeoutError as error:
            raise TimeoutError(f"{error}\n{self.output()[-4000:]}") from None

    def pause(self) -> None:
        self.process.send_signal(signal.SIGSTOP)

    def resume(self) -> None:
        self.process.send_signal(signal.SIGCONT)

    def kill(self) -> None:
        """SIGKILL, for the program and for whatever it started."""
        if self.process.poll() is None:
            os.killpg(self.process.pid, signal.SIGKILL)
        # Before the program is reaped, while its id cannot be anyone else's.
        self._watchdog.kill()
        self._watchdog.wait()
        self._watchdog.stdin.close()
        self.process.wait()
