import pytest

from tests.support.graphs import Recording

pytest_plugins = ["tests.support.fixtures"]


@pytest.fixture
def recorded(tmp_path_factory):
    """Unpacks a recorded graph by name, into a folder of the test's own."""
    return lambda name: Recording(name, tmp_path_factory.mktemp("recorded"))
