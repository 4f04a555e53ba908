"""`python -m tests.faults.soak --faults 1000 [--seed N] [--round N]`. tests/README.md has the method."""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import threading
import time
import traceback
from collections import Counter
from contextlib import ExitStack, suppress
from functools import cache
from importlib.util import find_spec
from itertools import count
from pathlib import Path
from random import Random

from tests.faults.nursery import Nursery
from tests.faults.rounds import CYCLE, EAGER_CLEANER, plan, play
from tests.faults.upgrades import OLDER, VARIABLE
from tests.support.isolated import can_isolate, is_isolated, isolated
from tests.support.kafka import Cluster
from tests.support.ray import RayCluster
from tests.support.s3 import S3


def _round(nursery, servers, seed, number, folder):
    round = plan(seed, number)
    with ExitStack() as stack:
        cluster = stack.enter_context(Cluster(round.brokers)) if round.brokers > 1 else servers("broker")
        s3 = servers("s3") if round.s3 else None
        ray = {"ray": stack.enter_context(RayCluster())} if round.ray else {}
        rig = stack.enter_context(
            round.rig(nursery, cluster, f"soak{number}", folder, f"{seed} {number}", s3=s3, **ray)
        )
        rig.settings |= round.settings
        try:
            events = play(rig, round.faults)
        except Exception:
            with suppress(Exception):
                (folder / "topics.json").write_text(json.dumps(rig.read(timeout=10), default=repr, indent=1))
            raise
        rig.kill()
        own = [topic for topic in rig.admin.list_topics().topics if topic.startswith(rig.topic(""))]
        for deleted in rig.admin.delete_topics(own).values():
            deleted.result()
        return round.kind, rig.struck, events, len(rig.source.history)


class Soak:
    """Each job has servers of its own to harm. It takes rounds until every kind is played and enough faults struck."""

    def __init__(self, seed, numbers, faults):
        self._seed, self._numbers, self._faults = seed, numbers, faults
        self.struck, self.kinds, self.totals, self.failed = Counter(), Counter(), Counter(), []
        self._started, self._lock = time.monotonic(), threading.Lock()

    def work(self):
        with Nursery() as nursery, ExitStack() as running:

            @cache
            def servers(kind):
                return running.enter_context(S3() if kind == "s3" else Cluster(1, EAGER_CLEANER))

            for number in self._numbers:
                if len(self.failed) >= 5 or (number >= len(CYCLE) and self.struck.total() >= self._faults):
                    break
                if plan(self._seed, number).kind.endswith("upgrade") and not OLDER:
                    print(
                        f"Round {number} is left out: it needs an older omnifeed in {VARIABLE}.", flush=True
                    )
                    continue
                if plan(self._seed, number).ray and not (is_isolated() and find_spec("ray")):
                    print(f"Round {number} is left out: it needs Ray and a network namespace.", flush=True)
                    continue
                folder = Path(tempfile.mkdtemp(prefix=f"soak-{self._seed}-{number}-"))
                try:
                    self._count(number, *_round(nursery, servers, self._seed, number, folder))
                    shutil.rmtree(folder)
                except Exception:
                    print(f"{traceback.format_exc()}Round {number} FAILED. See {folder}", flush=True)
                    self.failed.append(number)
                    running.close()  # It may have left the broker harmed.
                    servers.cache_clear()

    def report(self):
        for fault, times in sorted(self.struck.items()):
            print(f"{times:6}  {fault}")
        print("Rounds: " + ", ".join(f"{kind} ({times})" for kind, times in self.kinds.items()))
        totals = self.totals
        print(
            f"Seed {self._seed}: {totals['rounds']} rounds passed and {len(self.failed)} failed. Those that passed "
            f"had {self.struck.total()} faults of {len(self.struck)} kinds, {totals['commits']} commits and "
            f"{totals['events']} events. It took {time.monotonic() - self._started:.0f} s."
        )
        for number in self.failed:
            print(f"To play it again: python -m tests.faults.soak --seed {self._seed} --round {number}")

    def _count(self, number, kind, struck, events, commits):
        with self._lock:
            self.struck += struck
            self.kinds[kind] += 1
            self.totals.update(rounds=1, events=events, commits=commits)
            so_far = f"{self.struck.total()} after {time.monotonic() - self._started:.0f} s"
            print(f"Round {number} ({kind}): {struck.total()} faults, {events} events; {so_far}", flush=True)


def main():
    parser = argparse.ArgumentParser(description="Inflicts faults on a connector, and judges its topics.")
    parser.add_argument("--faults", type=int, default=1000, help="go on until at least so many have struck")
    parser.add_argument("--seed", type=int, default=Random().randrange(1 << 32))
    parser.add_argument("--round", type=int, help="play only this round of the seed")
    parser.add_argument("--jobs", type=int, default=2, help="rounds to play at once")
    options = parser.parse_args()
    if not is_isolated() and can_isolate():  # For Ray. Nothing can be fetched from in there.
        subprocess.run([sys.executable, "-m", "tests.support.tools", "kafka", "minio"], check=True)
        command = isolated(sys.executable, "-m", "tests.faults.soak", *sys.argv[1:])
        os.execvp(command[0], command)
    print(f"Seed {options.seed}", flush=True)
    soak = Soak(options.seed, count() if options.round is None else iter([options.round]), options.faults)
    jobs = [threading.Thread(target=soak.work, daemon=True) for _ in range(options.jobs)]
    for job in jobs:
        job.start()
    for job in jobs:
        job.join()
    soak.report()
    return bool(soak.failed) or (options.round is None and soak.struck.total() < options.faults)


if __name__ == "__main__":
    sys.exit(main())
