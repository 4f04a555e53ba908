"""A seed fixes everything: each record's bytes, offset and time, and the order of all writes."""

import hashlib
import os
import pickle
import subprocess
import sys

import pytest

from tests.simulation.driver import Simulation
from tests.simulation.features import FEATURES
from tests.simulation.history import table_history
from tests.simulation.scenarios import Everything
from tests.support.graphs import CHECKOUT

pytestmark = pytest.mark.slow

_CHILD = """
import pickle, sys
from tests.simulation.test_seeds import digests
print(*digests(pickle.load(sys.stdin.buffer), 1))
"""


def digests(histories, seed):
    """Lance names its files at random, so runs can be compared only over the same files."""
    found = []
    for name, history in histories.items():
        with FEATURES[name].settings(history) as settings:
            run = Simulation(history, settings, Everything(), seed)
            everything = run.play().topics, run.model.writes.attempted, run.clock.time()
        found.append(hashlib.sha256(repr(everything).encode()).hexdigest())
    return found


def test_a_seed_gives_the_same_run_in_any_process_and_another_seed_gives_another(tmp_path):
    operations = FEATURES["gaps_compared"].operations
    histories = {
        "gaps_compared": table_history(tmp_path / "tables", 1, operations, names="abcde", acts=2),
        "graph": FEATURES["graph"].history(tmp_path / "graph", 1, short=True),
    }
    first = digests(histories, 1)
    assert digests(histories, 1) == first
    assert set(digests(histories, 2)).isdisjoint(first)
    other_hashes = {"PYTHONHASHSEED": "2" if os.environ.get("PYTHONHASHSEED") == "1" else "1"}
    printed = subprocess.check_output(
        [sys.executable, "-c", _CHILD],
        input=pickle.dumps(histories),
        env=os.environ | other_hashes,
        cwd=CHECKOUT,
    )
    assert printed.decode().split() == first
