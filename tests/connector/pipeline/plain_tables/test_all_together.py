"""A folder whose tables take turns, with repeated keys, no key, bad rows, cleanups and crashes all at once."""

import json
import random
from collections import Counter
from datetime import timedelta

import lance
import pytest

from omnifeed.connector.state.phases import Trigger
from omnifeed.connector.state.state import Request
from omnifeed.connector.turns import fair_turns as turns
from omnifeed.connector.turns import holds
from tests.support.loose_tables import LooseTable
from tests.support.memory import InMemory

LIMIT, LONG = 5000, "x" * 6000
SETTINGS = {
    "source.key": {"a": ["id"], "b": ["id"], "keyless": "none"},
    "on_duplicate_key": "keep_one",
    "on_bad_row": "dead_letter",
    "kafka.max_transaction_events": 3,
    "poll_interval": "1ms",
}


@pytest.fixture(autouse=True)
def short_turns(monkeypatch):
    monkeypatch.setattr(turns, "_TURN_SECONDS", 0.001)
    monkeypatch.setattr(holds, "_FIRST_RETRY_SECONDS", 3600)


def disturb(table, chance):
    dataset, some = lance.dataset(table.path), f"v = {chance.randrange(3)} AND id % 2 = {chance.randrange(2)}"
    match chance.randrange(9):
        case 0:
            dataset.update({"secret": f"'{LONG}'"}, some)
        case 1:
            dataset.update({"id": "NULL"}, some)
        case 2 | 3:
            if chance.randrange(2):
                dataset.optimize.compact_files(num_threads=1)
            keep = chance.randrange(1, 4)
            dataset.cleanup_old_versions(timedelta(0), retain_versions=keep, delete_unverified=True)
        case _:
            table.change()


def without_nulls(row):
    """A null column that was added later is not in the older records."""
    return json.dumps({name: value for name, value in row.items() if value is not None}, sort_keys=True)


def assert_equal(published, name, table):
    good = [row for row in table.rows() if row["secret"] != LONG]
    if name == "keyless":
        copies = published.copies("table.keyless").elements()
        assert Counter(without_nulls(json.loads(row)) for row in copies) == Counter(map(without_nulls, good))
        return
    held = published.replay(f"table.{name}")
    assert set(map(without_nulls, held.values())) <= set(map(without_nulls, good))
    partly_bad = {row["id"] for row in table.rows() if row["secret"] == LONG}
    assert held.keys() >= {row["id"] for row in good} - partly_bad - {None}


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.slow
def test_the_topics_end_up_equal_to_the_tables(tmp_path, seed):
    chance = random.Random(seed)
    tables = {n: LooseTable(tmp_path / f"{n}.lance", f"{n}{seed}") for n in SETTINGS["source.key"]}
    on_gap = ("diff", "resnapshot", "stop")[seed % 3]
    connector = InMemory(
        tmp_path, SETTINGS | {"on_gap": on_gap, "snapshot.order": ("storage", "key")[seed % 2]}
    )
    connector.max_bytes = LIMIT

    def run(requests=(), *, steps=None):
        try:
            for step, _ in enumerate(
                connector.steps(requests=requests, take_turns=True, hold_partitions=True)
            ):
                if step == steps:
                    break
                if steps and chance.randrange(4) == 0:
                    disturb(chance.choice(list(tables.values())), chance)
        finally:
            connector.pipeline.end_scans()

    for round in range(5):
        for table in chance.choices(list(tables.values()), k=6):
            disturb(table, chance)
        asked = [Request(f"r{round}", Trigger.RESNAPSHOT_ASKED, (chance.choice(list(tables)),))]
        run(asked if chance.randrange(4) == 0 else (), steps=chance.randrange(1, 25))
        run()
        if held := connector.pipeline.state.held:
            assert on_gap == "stop"
            assert all("omnifeed resnapshot" in str(hold.error) for hold in held.values())
            run([Request(f"{name}{round}", Trigger.RESNAPSHOT_ASKED, (name,)) for name in held])
            assert not connector.pipeline.state.held
        published = connector.published.check(interleaved=True)
        for name, table in tables.items():
            assert_equal(published, name, table)
