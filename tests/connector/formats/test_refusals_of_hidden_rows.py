"""No message about a bad row quotes a value of a table that hides something."""

import pytest

from omnifeed.connector import subscribe
from omnifeed.store.errors import Halt
from tests.support.cli import omnifeed
from tests.support.memory import InMemory
from tests.support.tables import write

MARK = "zq7marked"
HIDING = {"source": {"key": ["id"]}, "select": {"exclude_properties": ["t.*"]}}


def table(tmp_path, id):
    return write(tmp_path / "t.lance", {"id": [id], "secret": [MARK]}).uri


def test_an_oversized_row_is_refused_without_its_key(tmp_path):
    connector = InMemory(table(tmp_path, MARK * 2000), HIDING)
    connector.max_bytes = 10_000
    with pytest.raises(Halt, match=r"The record for t \*\*\*\* is") as refusal:
        connector.run()
    assert MARK not in str(refusal.value)


def test_an_encoders_own_words_are_left_out(tmp_path, monkeypatch):
    def refuse(*_):
        raise ValueError(f"cannot write {MARK}")

    monkeypatch.setattr("omnifeed.connector.formats.debezium.Debezium.values", refuse)
    path = table(tmp_path, "a")
    shown = omnifeed("changes", path, settings={"source": HIDING["source"]}, status=3).messages
    hidden = omnifeed("changes", path, settings=HIDING, status=3).messages
    assert MARK in shown
    assert "cannot be encoded" in hidden and MARK not in hidden


def test_a_dead_letter_is_logged_without_its_key(tmp_path, caplog):
    path, settings = table(tmp_path, MARK * 5000), HIDING | {"on_bad_row": "dead_letter"}
    list(subscribe(path, follow=False, settings=settings))
    for log in (caplog.text, omnifeed("changes", path, settings=settings).messages):
        assert "Dead letter" in log and MARK not in log
