"""Logs are for people on a terminal and JSON elsewhere, and hold no secret either way."""

import contextlib
import json
import logging
import os
import pty
import re
import sys
import threading

import pytest

from omnifeed.connector.settings.load import load_settings
from omnifeed.connector.telemetry.logs import logging_to_stderr, progress
from omnifeed.connector.telemetry.metrics import Metrics
from tests.support.processes import wait_until

log = logging.getLogger("omnifeed")


@contextlib.contextmanager
def terminal(monkeypatch):
    """Makes standard error a real terminal. Yields what has been shown on it so far."""
    ours, theirs = pty.openpty()
    shown = bytearray()

    def read():
        with contextlib.suppress(OSError):
            while data := os.read(ours, 4096):
                shown.extend(data)

    threading.Thread(target=read, daemon=True).start()
    with open(theirs, "w") as stream, monkeypatch.context() as patch:
        patch.setattr(sys, "stderr", stream)
        patch.setenv("TERM", "xterm")
        patch.setenv("NO_COLOR", "1")
        yield lambda: shown.decode(errors="replace")


def test_off_a_terminal_each_line_is_json_and_there_is_no_bar(capsys):
    with logging_to_stderr(), progress(lambda: ("Snapshot", 1, 2)):
        log.warning('One "line"\nor two.')
    (line,) = map(json.loads, capsys.readouterr().err.splitlines())
    assert (line["level"], line["message"]) == ("warning", 'One "line"\nor two.')


def test_on_a_terminal_lines_are_for_people(monkeypatch):
    with terminal(monkeypatch) as shown, logging_to_stderr():
        log.warning("Mind the gap.")
        wait_until(lambda: "\n" in shown(), "a line")  # A terminal passes on a line's end separately.
        assert re.fullmatch(r"\d\d:\d\d:\d\d warning: Mind the gap.\r\n", shown())


@pytest.mark.parametrize("work", ["Snapshot", "Backlog"])
def test_on_a_terminal_a_snapshot_or_backlog_has_a_bar(monkeypatch, work):
    metrics = Metrics("crm")
    (metrics.start_snapshot if work == "Snapshot" else metrics.start_backlog)(750)
    with terminal(monkeypatch) as shown, progress(metrics.work):
        wait_until(lambda: "0/750" in shown(), "the bar")
        assert work in shown()


def test_secrets_are_blanked_whoever_logs_them(capsys, monkeypatch):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "from-the-environment")
    secrets = ["source.token=t0ken!", "select.hash_key=k3y-k3y", "kafka.client.sasl.password=pa$$word"]
    load_settings(assignments=[*secrets, "source.storage_options.aws_secret_access_key=s3cret/+"])
    with logging_to_stderr():
        logging.getLogger("a.library").error("t0ken! k3y-k3y pa$$word s3cret/+ from-the-environment")
        log.error("https://me:pw@host/graphs/crm")
    messages = [json.loads(line)["message"] for line in capsys.readouterr().err.splitlines()]
    assert messages == ["*** *** *** *** ***", "https://***@host/graphs/crm"]
