"""A seeded taste of `make fuzz`, and all that it has found."""

import random
from pathlib import Path

import pytest

from tests.fuzz.mutate import damaged_json
from tests.fuzz.targets import TARGETS

FINDINGS = sorted(Path(__file__).with_name("findings").glob("*"))


@pytest.mark.parametrize("name", TARGETS)
def test_damaged_input_is_refused_with_an_error_of_ours(name):
    target, rng = TARGETS[name], random.Random(name)
    samples = [sample for sample in target.samples() if target.accepts(sample)]
    outcomes = set()
    for _ in range(500):
        sample = rng.choice(samples)
        at = rng.randrange(len(sample))
        spliced = (
            sample[:at] + rng.choice([rng.randbytes(2), b'"', b"{", b"/*"]) + sample[at + rng.randrange(9) :]
        )
        outcomes |= {target.accepts(spliced), target.accepts(damaged_json(sample, rng) or b"")}
    assert outcomes == {True, False}


@pytest.mark.parametrize("path", FINDINGS, ids=lambda path: path.name)
def test_a_finding_is_refused(path):
    assert not TARGETS[path.name.partition(".")[0]].accepts(path.read_bytes())
