import pytest

from omnifeed.connector.resync.policy import GapPolicy


@pytest.fixture(autouse=True)
def reconciling_at_the_head(request, monkeypatch):
    """Releases up to 0.2 skipped from a gap to the head, and so lost a readable update in the scenario `graph-gap`.

    With that one decision put back, all else must be as recorded. `test_gap_remedies.py` has the update.
    """
    if "graph-gap" in request.node.name:
        monkeypatch.setattr(GapPolicy, "goes_on_from_survivor", lambda *_, **__: False)
