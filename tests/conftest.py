import gc

import pytest

from omnifeed.connector.telemetry import hints
from tests.support.graphs import Recording

pytest_plugins = ["tests.support.fixtures"]


@pytest.fixture
def recorded(tmp_path_factory):
    """Unpacks a recorded graph by name, into a folder of the test's own."""
    return lambda name: Recording(name, tmp_path_factory.mktemp("recorded"))


@pytest.fixture(autouse=True)
def own_secrets(monkeypatch):
    """Or one test's password would be blanked in the messages of the next."""
    monkeypatch.setattr("omnifeed.connector.secrets._secrets", set())
    hints.remember(None, {}, ())


def pytest_collection_finish():
    """Spares the garbage collector from walking the imported libraries again and again."""
    gc.freeze()
    gc.set_threshold(20_000)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if not {"kafka", "s3"}.isdisjoint(item.fixturenames):
            item.add_marker(pytest.mark.servers)
