"""Every feature under every scenario. `make simulate SEEDS=1-50` tries more seeds."""

import os
import random
from functools import cache, partial

import pytest

from tests.simulation.driver import Simulation
from tests.simulation.features import FEATURES, KEYED, Plain
from tests.simulation.history import table_history
from tests.simulation.scenarios import SCENARIOS, CrashAt

pytestmark = pytest.mark.slow

_CHOSEN = os.environ.get("SIMULATION_SEEDS")
_FIRST, _, _LAST = (_CHOSEN or "1").partition("-")
SEEDS = range(int(_FIRST), int(_LAST or _FIRST) + 1)


@pytest.fixture(params=SEEDS, scope="module")
def seed(request):
    return request.param


@pytest.fixture(autouse=True)
def how_to_replay(request, seed):
    """pytest shows it if the test fails."""
    print(f"Replay: make simulate SEEDS={seed} ARGS=\"-k '{request.node.name}'\"")


@pytest.fixture(scope="module")
def history_of(tmp_path_factory):
    """The scenarios share a feature's history."""

    @cache
    def write(name, seed, short):
        return FEATURES[name].history(tmp_path_factory.mktemp(name), seed, short=short)

    return write


@pytest.mark.parametrize("trouble", SCENARIOS)
@pytest.mark.parametrize("name", FEATURES)
def test_a_feature_is_exact(history_of, name, trouble, seed):
    feature, scenario = FEATURES[name], SCENARIOS[trouble]()
    history = history_of(name, seed, scenario.is_short)
    with feature.settings(history) as settings:
        feature.check(Simulation(history, settings, scenario, seed).play(), history)
    # By chance, a seed may spare a run. The fixed ones must not.
    assert scenario.struck or _CHOSEN, "nothing went wrong"


def test_a_crash_at_any_write_and_another_during_recovery_lose_and_repeat_nothing(tmp_path, seed):
    """Unlike `CrashEverywhere`, each crash meets an instance that has run from the start, and topics without debris."""
    history = table_history(tmp_path, seed, ("upsert", "delete"), names="a", acts=2)
    simulation, rng = partial(Simulation, history, KEYED, seed=seed), random.Random(seed)
    simulation(undisturbed := CrashAt()).play()
    assert undisturbed.writes > 20
    for number in range(undisturbed.writes):
        scenario = CrashAt(number, number + rng.randint(1, 6))
        Plain().check(simulation(scenario).play(), history)
        assert scenario.crashes
