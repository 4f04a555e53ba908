"""Faults of a subscriber that follows a busy LanceDB folder, beside the connector."""

import signal
import time
from datetime import timedelta

from tests.faults.folder_checker import holds_one_row_of_each_key
from tests.faults.process_faults import LARGE
from tests.faults.rig import PATIENCE, TRANSACTION_EVENTS
from tests.faults.subscriber import held
from tests.support.processes import wait_until

_LATEST_FATAL_WRITE = 6  # Each batch takes three.


def subscriber_killed_across_cleanups(rig):
    """It is killed at a random time, and then amid the corrections after each of two cleanups."""
    subscriber = _start(rig)
    _await_equal(rig, subscriber)
    rig.source.write(LARGE)
    time.sleep(rig.random.uniform(0, 0.2))
    _kill(subscriber)
    struck = sum(_killed_after_a_gap(rig) for _ in range(2))
    subscriber = _start(rig)
    _await_equal(rig, subscriber)
    rig.source.write()
    _await_equal(rig, subscriber)
    _kill(subscriber)
    return struck or False


def _killed_after_a_gap(rig):
    """False if the corrections ended before the fatal write."""
    _make_a_gap(rig.source)
    subscriber = _start(rig, rig.random.randrange(_LATEST_FATAL_WRITE))
    wait_until(lambda: _has_ended(subscriber) or _is_equal(rig), "the corrections", PATIENCE)
    has_struck = _has_ended(subscriber)
    _kill(subscriber)
    return has_struck


def _start(rig, fatal_write=None):
    source = {"key": ["id"], "storage_options": rig.settings.get("source.storage_options", {})}
    settings = {name: rig.settings[name] for name in ("poll_interval", "on_gap", "on_duplicate_key")}
    settings |= {"source": source, "kafka": {"max_transaction_events": TRANSACTION_EVENTS}}
    return rig.fork_subscriber(
        source=rig.settings["source.uri"], folder=str(rig.folder), settings=settings, fatal_write=fatal_write
    )


def _make_a_gap(source):
    for size in (LARGE, None):
        source.write(size)
    source.finish()
    for name in source.heads:
        source.apply(
            name, lambda table: table.to_lance().cleanup_old_versions(timedelta(0), retain_versions=1)
        )
    source.finish()


def _has_ended(subscriber):
    status = subscriber.process.poll()
    assert status in (None, -signal.SIGKILL), subscriber.output()
    return status is not None


def _kill(subscriber):
    if not _has_ended(subscriber):
        subscriber.kill()


def _await_equal(rig, subscriber):
    subscriber.wait_until(lambda: _is_equal(rig), "the subscriber held the tables", PATIENCE)


def _is_equal(rig):
    source = rig.source
    return source.idle and all(
        holds_one_row_of_each_key(held(rig.folder, name), source.history[name, head])
        for name, head in source.heads.items()
    )
