"""A subscriber with `read_back`, over histories with gaps. `make simulate SEEDS=1-50` tries more seeds."""

import random

import pytest

from omnifeed.connector.subscriber import row_comparer
from tests.simulation.history import table_history
from tests.simulation.subscriber import Subscriber
from tests.simulation.test_scenarios import SEEDS

pytestmark = pytest.mark.slow

GAPS = ("clean_up", "write_and_clean_up", "clean_up_the_oldest", "clean_up_past_a_tag")


@pytest.fixture(params=["state", "position"])
def state(request, tmp_path):
    """Gives each run a file of its own, or None to resume by position."""
    return lambda run: tmp_path / f"{run}.state" if request.param == "state" else None


@pytest.mark.parametrize("seed", SEEDS)
def test_a_crash_at_any_write_and_another_during_recovery_lose_nothing(tmp_path, state, seed):
    history, rng = table_history(tmp_path, seed, ("clean_up",), names="a"), random.Random(seed)
    undisturbed = Subscriber(history, seed, state("undisturbed")).play()
    assert undisturbed.comparisons == 2
    runs = [
        Subscriber(history, seed + number, state(number), {number, number + rng.randint(1, 4)}).play()
        for number in range(undisturbed.writes)
    ]
    assert all(run.crashes for run in runs) and any(run.crashes_in_corrections for run in runs)


@pytest.mark.parametrize("seed", SEEDS)
def test_crashes_at_random_lose_nothing_whatever_survives_a_cleanup(tmp_path, state, seed):
    history, rng = table_history(tmp_path, seed, ("insert", "update", *GAPS)), random.Random(seed)
    writes = Subscriber(history, seed, state("undisturbed")).play().writes
    for number in range(2):
        run = Subscriber(history, seed + number, state(number), rng.sample(range(writes), writes // 4)).play()
        assert run.crashes and run.comparisons


@pytest.mark.parametrize(("differs", "complaint"), [(False, "differs from"), (True, "that was right")])
def test_a_comparison_that_misses_or_invents_changes_is_caught(tmp_path, monkeypatch, differs, complaint):
    monkeypatch.setattr(row_comparer, "differs", lambda *_: differs)
    with pytest.raises(AssertionError, match=complaint):
        Subscriber(table_history(tmp_path, 1, ("update", "clean_up"), names="a"), 1, None).play()
