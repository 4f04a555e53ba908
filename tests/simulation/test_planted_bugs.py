"""Each bug is caught by the scenario that is meant for it, under a seed that passes without the bug."""

import uuid

import pytest

from omnifeed.connector.pipeline import pausing
from omnifeed.connector.scan.cursors import BackgroundCursors, NotReady
from omnifeed.connector.sinks.kafka import hanging_transactions
from omnifeed.connector.sinks.kafka.producer import Transactions
from omnifeed.connector.sinks.kafka.publisher import Publisher
from omnifeed.connector.state.pauses import Pauses
from omnifeed.connector.state.updates.turns import PausesHeard
from tests.simulation.driver import Scenario, Simulation
from tests.simulation.features import KEYED, Plain
from tests.simulation.scenarios import SCENARIOS

pytestmark = pytest.mark.slow

_SEEDS = range(1, 21)


def checkpoint_in_a_later_transaction(patch):
    commit = Publisher._commit

    def commit_records_first(self):
        self._transactions.commit()
        self._transactions.begin()
        commit(self)

    patch.setattr(Publisher, "_commit", commit_records_first)


def producer_kept_after_a_repeated_commit(patch):
    patch.setattr(Transactions, "_must_renew", property(lambda _: False, lambda *_: None), raising=False)


def hanging_transactions_ignored(patch):
    patch.setattr(hanging_transactions, "find_leftovers", lambda _: [])


def markers_not_awaited(patch):
    patch.setattr(Publisher, "_await_markers", lambda *_: None)


def no_fencing(patch):
    init = Transactions.__init__
    patch.setattr(
        Transactions, "__init__", lambda self, topics, id=None: init(self, topics, uuid.uuid4().hex)
    )


def paused_tables_keep_their_turns(patch):
    patch.setattr(pausing, "RolledBack", lambda name, checkpoint: PausesHeard(Pauses()))


@pytest.fixture(scope="module")
def history(tmp_path_factory):
    return Plain().history(tmp_path_factory.mktemp("history"), 1)


def simulate(history, scenario, seed):
    Plain().check(Simulation(history, KEYED, scenario(), seed).play(), history)


def seed_that_fails(history, scenario):
    for seed in _SEEDS:
        try:
            simulate(history, scenario, seed)
        except AssertionError as objection:
            print(f"Seed {seed}: {objection}")
            return seed
    pytest.fail("no seed caught the bug")


@pytest.mark.parametrize(
    ("plant", "trouble"),
    [
        (checkpoint_in_a_later_transaction, "crashes"),
        (producer_kept_after_a_repeated_commit, "late_commits"),
        (hanging_transactions_ignored, "lost_markers"),
        (markers_not_awaited, "lost_markers"),
        (no_fencing, "rivals"),
        (paused_tables_keep_their_turns, "pausing"),
    ],
)
def test_a_bug_that_only_trouble_shows_is_caught(history, monkeypatch, plant, trouble):
    plant(monkeypatch)
    simulate(history, Scenario, 1)
    seed = seed_that_fails(history, SCENARIOS[trouble])
    monkeypatch.undo()
    simulate(history, SCENARIOS[trouble], seed)


def test_a_batch_that_is_lost_when_its_table_gives_up_the_turn_is_caught(history, monkeypatch):
    take = BackgroundCursors.take

    def forgetful_take(self, scan):
        try:
            return take(self, scan)
        except NotReady:
            if cursor := self._open.get(scan.stream):
                cursor.reading.result()
                cursor.reading = None
            raise

    monkeypatch.setattr(BackgroundCursors, "take", forgetful_take)
    seed = seed_that_fails(history, Scenario)
    monkeypatch.undo()
    simulate(history, Scenario, seed)
