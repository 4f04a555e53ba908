"""Backlogs under every scenario. The other features' transactions are too small to hold a run."""

from contextlib import contextmanager
from functools import cache

import pytest

from omnifeed.connector.sinks.kafka.publisher import Publisher
from omnifeed.connector.state.updates.runs import RunPublished
from tests.faults import checker
from tests.simulation.driver import Simulation
from tests.simulation.features import Plain
from tests.simulation.history import WRITES, graph_history, table_history
from tests.simulation.scenarios import SCENARIOS, CrashEverywhere
from tests.simulation.test_scenarios import SEEDS

pytestmark = pytest.mark.slow

ROOMY = {"kafka.max_transaction_events": 1000}


class Backlogs(Plain):
    def history(self, root, seed, *, short=False):
        if short:
            return table_history(root, seed, WRITES, names="a", acts=2)
        return table_history(root, seed, WRITES * 3)

    def chosen(self, history):
        return ROOMY


class GraphBacklogs(Plain):
    def history(self, root, seed, *, short=False):
        return graph_history(root, seed, commits=7, acts=2 if short else 3)

    @contextmanager
    def settings(self, history):
        yield ROOMY

    def check(self, published, history):
        head = list(history.versions)[-1]
        checker.judge(published.data, published.values("transaction"), history.versions, head)


SOURCES = {"tables": Backlogs(), "graph": GraphBacklogs()}


@pytest.fixture(scope="module")
def history_of(tmp_path_factory):
    @cache
    def write(name, seed, short):
        return SOURCES[name].history(tmp_path_factory.mktemp(name), seed, short=short)

    return write


@pytest.fixture
def runs_sent(monkeypatch):
    """The last `seq` of each run that a publisher began to send."""
    sent, add = [], Publisher.add

    def noting(publisher, step):
        if step.commits > 1:
            sent.append(step.checkpoint.seq)
        add(publisher, step)

    monkeypatch.setattr(Publisher, "add", noting)
    return sent


def simulate(history_of, name, scenario, seed):
    feature, history = SOURCES[name], history_of(name, seed, scenario.is_short)
    with feature.settings(history) as settings:
        feature.check(Simulation(history, settings, scenario, seed).play(), history)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("trouble", SCENARIOS)
@pytest.mark.parametrize("name", SOURCES)
def test_runs_are_exact(history_of, runs_sent, name, trouble, seed):
    scenario = SCENARIOS[trouble]()
    simulate(history_of, name, scenario, seed)
    if seed == 1:  # By chance, another history may have no run.
        assert runs_sent
        assert len(set(runs_sent)) < len(runs_sent) or not isinstance(scenario, CrashEverywhere)


def test_a_run_whose_checkpoint_does_not_count_its_events_is_caught(history_of, monkeypatch):
    apply = RunPublished.applied_to

    def uncounted(run, state):
        return apply(RunPublished(run.partition, run.tried, run.commits, 0, run.serial), state)

    monkeypatch.setattr(RunPublished, "applied_to", uncounted)
    with pytest.raises(AssertionError):
        simulate(history_of, "tables", SCENARIOS["crashes"](), 1)
