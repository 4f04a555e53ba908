"""Fuzzes each parser with atheris for a bounded time: `python -m tests.fuzz [--seconds N] [TARGET...]`.

A finding is saved in `tests/fuzz/findings/`, where the tests replay it from then on.
"""

import argparse
import random
import subprocess
import sys
import tempfile
from contextlib import nullcontext
from pathlib import Path

import atheris

from tests.fuzz.mutate import damaged_json

IS_CHILD = any(argument.startswith("--corpus") for argument in sys.argv)
with atheris.instrument_imports(include=["omnifeed"]) if IS_CHILD else nullcontext():
    from tests.fuzz.targets import TARGETS

FINDINGS = Path(__file__).with_name("findings")


def mutate(data, size, seed):
    rng = random.Random(seed)
    mutated = damaged_json(data, rng) if rng.random() < 0.5 else None
    return mutated if mutated and len(mutated) <= size else atheris.Mutate(data, size)


def fuzz(name, seconds, corpus):
    """libFuzzer ends the process, so each target needs its own."""
    for number, sample in enumerate(TARGETS[name].samples()):
        Path(corpus, str(number)).write_bytes(sample)
    limits = [f"-max_total_time={seconds}", "-timeout=10", "-rss_limit_mb=1500", "-max_len=16384"]
    options = [f"-artifact_prefix={FINDINGS}/{name}.", "-verbosity=0", "-print_final_stats=1"]
    FINDINGS.mkdir(exist_ok=True)

    def run(data):
        TARGETS[name].accepts(data)

    atheris.Setup([name, *limits, *options, corpus], run, custom_mutator=mutate)
    atheris.Fuzz()


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.fuzz", description=__doc__)
    parser.add_argument("targets", nargs="*", metavar="TARGET", help=", ".join(TARGETS))
    parser.add_argument("--seconds", type=int, default=60, help="for each target")
    parser.add_argument("--corpus", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.corpus:
        fuzz(arguments.targets[0], arguments.seconds, arguments.corpus)
    failed = False
    for name in arguments.targets or TARGETS:
        with tempfile.TemporaryDirectory() as corpus:
            command = [sys.executable, "-m", "tests.fuzz", name, f"--seconds={arguments.seconds}"]
            done = subprocess.run(
                [*command, f"--corpus={corpus}"], capture_output=True, text=True, errors="replace"
            )
        runs = done.stderr.partition("number_of_executed_units:")[2].split()[:1]
        print(
            f"{name}: {'FAILED' if done.returncode else 'no finding'} after {''.join(runs) or 0} inputs",
            flush=True,
        )
        if done.returncode:
            print(done.stdout[-3000:] or done.stderr[-3000:])
            failed = True
    return int(failed)


sys.exit(main())
