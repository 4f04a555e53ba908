"""A table `t` that hides an address, steps that move it about, and the advice in its halts."""

import json
import re
from datetime import timedelta

import lance
import pytest

from omnifeed.store import Halt
from tests.support.memory import InMemory
from tests.support.tables import write

ADDRESS = "ada@example.org"
PERSON = {"id": [1], "email": [ADDRESS], "name": ["Ada"]}
MASK = {"select.mask": ["t.email"]}
RULES = [MASK, {"select.exclude_properties": ["t.email"]}, {"select.properties": ["t.name"]}]
every_rule = pytest.mark.parametrize("rules", RULES, ids=lambda rules: next(iter(rules)))


def following(path, rules=MASK):
    connector = InMemory(path.parent, {"source.key": ["id"], "on_gap": "diff", **rules})
    connector.run()
    return connector


def row(connector, table="t"):
    """The first row in the topic. No record of any topic may have the address."""
    assert not any(
        ADDRESS.encode() in (r.value or b"") for records in connector.topics.values() for r in records
    )
    return connector.published.replay(f"table.{table}")[1]


def halt_of(connector, settings=None):
    with pytest.raises(Halt) as halt:
        connector.run(settings)
    assert ADDRESS not in str(halt.value)
    row(connector)
    return str(halt.value)


def rename(path, *pairs):
    for old, new in pairs:
        lance.dataset(path).alter_columns({"path": old, "name": new})


def clean_up(path):
    lance.dataset(path).cleanup_old_versions(timedelta(0), delete_unverified=True)


def compact(path):
    write(
        path,
        lance.dataset(path).to_table().slice(0, 1).set_column(0, "id", [[lance.dataset(path).version + 100]]),
    )
    lance.dataset(path).optimize.compact_files()


def review_in(message):
    """The entry of `select.reviewed` that the message gives, as settings."""
    return {"select.reviewed": json.loads(re.search(r"`select\.reviewed: (\{.*?\})`", message)[1])}
