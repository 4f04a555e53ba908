"""Faults at chosen writes, and how the connector gets over each."""

import pytest

from tests.simulation.driver import Scenario, Simulation
from tests.simulation.features import KEYED, Plain
from tests.simulation.history import table_history
from tests.simulation.kafka import Fault, Kind
from tests.simulation.kafka.faults import once

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def history(tmp_path_factory):
    return table_history(tmp_path_factory.mktemp("short"), 1, ("upsert", "delete"), names="a", acts=2)


def kinds_written(history, befall):
    scenario = Scenario()
    scenario.befall = befall
    run = Simulation(history, KEYED, scenario, 1)
    Plain().check(run.play(), history)
    return [write.kind for write in run.model.writes.attempted]


@pytest.mark.parametrize("fault", [Fault.LOSE, Fault.LOSE_REPLY, Fault.DELAY])
def test_a_commit_in_doubt_is_published_once_and_the_producer_is_renewed(history, fault):
    spoil = once(fault, lambda write: write.kind is Kind.COMMIT)

    def befall(write, run):
        if write.kind is Kind.APPEND:  # The worst moment: it would end the next transaction half done.
            run.model.deliver_late()
        return spoil(write)

    assert kinds_written(history, befall).count(Kind.INIT) == 2


def test_a_transaction_whose_abort_markers_were_lost_is_not_published(history):
    crash = once(Fault.CRASH, lambda write: write.kind is Kind.COMMIT and write.number > 25)

    def befall(write, run):
        earlier = [each.kind for each in run.model.writes.attempted if each.kind is not Kind.MARKER]
        is_lost = write.kind is Kind.MARKER and earlier[-1] is Kind.INIT and "table" in write.subject
        return Fault.LOSE if is_lost else crash(write)

    assert Kind.ABORT in kinds_written(history, befall)
