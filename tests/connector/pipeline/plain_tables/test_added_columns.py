"""A column that is added with values publishes each row once."""

import pytest

from tests.support.memory import InMemory
from tests.support.tables import summary, write


def after_adding(tmp_path, settings, columns):
    table = write(tmp_path / "t.lance", {"id": [1, 2], "text": ["a", None]})
    connector = InMemory(tmp_path / "t.lance", {"source.key": ["id"], **settings})
    connector.run()
    table.add_columns(columns)
    connector.run()
    return connector.published


@pytest.mark.parametrize(
    ("settings", "events"), [({}, "u1 u2"), ({"select.ops": ["insert", "delete"]}, "r1 r2")]
)
def test_a_constant_column(tmp_path, settings, events):
    published = after_adding(tmp_path, settings, {"lang": "'en'"})
    assert summary(published.events()) == f"r1 r2 {events}"
    assert [row["lang"] for row in published.replay("table.t").values()] == ["en", "en"]


def test_a_constant_column_that_is_masked(tmp_path):
    published = after_adding(tmp_path, {"select.mask": ["t.*"]}, {"lang": "'en'"})
    assert summary(published.events()) == "r1 r2 u1 u2"
    assert all(row["lang"] != "en" for row in published.replay("table.t").values())


def test_a_column_with_nulls_updates_only_the_other_rows(tmp_path):
    assert summary(after_adding(tmp_path, {}, {"big": "upper(text)"}).events()) == "r1 r2 u1"
