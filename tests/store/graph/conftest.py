import shutil
from functools import cache
from itertools import count

import pytest

from omnifeed.store.lance import latest_version
from tests.support.graphs import Recording
from tests.support.later import Rewritten
from tests.support.reading import Spy


@pytest.fixture(scope="session")
def original(tmp_path_factory):
    """A recording that tests share, and so must not change."""
    return cache(lambda name: Recording(name, tmp_path_factory.mktemp("original")))


@pytest.fixture(scope="session")
def rewritten(original, tmp_path_factory):
    """A whole recording in another format. Tests share it, and so must not change it."""

    @cache
    def rewritten(name, format, system=None):
        path = tmp_path_factory.mktemp("rewritten") / "graph.omni"
        return Rewritten(original(name), path, format, system=system).play()

    return rewritten


@pytest.fixture
def begin(original, tmp_path):
    """A graph of the test's own, before the recording's commits are played into it."""
    numbers = count()
    return lambda name, *args, **options: Rewritten(
        original(name), tmp_path / f"{next(numbers)}.omni", *args, **options
    )


@pytest.fixture
def put():
    """Replaces one folder with a copy of another."""

    def put(source, target):
        shutil.rmtree(target, ignore_errors=True)
        return shutil.copytree(source, target)

    return put


@pytest.fixture
def spy(monkeypatch):
    return Spy(monkeypatch)


@pytest.fixture
def watchful(monkeypatch):
    """Every poll makes the checks that otherwise come once a second."""
    monkeypatch.setattr(latest_version, "_LOCAL_RECHECK_SECONDS", 0)
    monkeypatch.setattr(latest_version, "_UNTOUCHED_RECHECK_SECONDS", 0)


@pytest.fixture
def trusting(monkeypatch):
    """No poll makes the periodic checks, however slow the machine."""
    monkeypatch.setattr(latest_version, "_LOCAL_RECHECK_SECONDS", 3600)
    monkeypatch.setattr(latest_version, "_REMOTE_RECHECK_SECONDS", 3600)
