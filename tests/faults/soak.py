"""`python -m tests.faults.soak --faults 1000 [--seed N] [--round N]`. docs/faults.md has the method."""

import argparse
import json
import shutil
import sys
import tempfile
import threading
import time
import traceback
from collections import Counter
from contextlib import ExitStack, suppress
from functools import cache
from itertools import count
from pathlib import Path
from random import Random

from tests.faults import kafka_faults as kafka
from tests.faults import process_faults as process
from tests.faults import storage_faults as storage
from tests.faults.nursery import Nursery
from tests.faults.rig import Rig
from tests.support.kafka import Cluster
from tests.support.s3 import S3

#: Drawn by weight in every round. The quicker a fault, the more often.
USUAL = {
    process.kill_at_a_random_time: 24,
    process.kill_at_a_request: 28,
    process.kill_in_a_split_commit: 7,
    process.kill_in_a_resnapshot: 2,
    process.kill_in_a_views_install: 2,
    process.kill_with_the_commit_under_way: 3,
    process.sigterm: 6,
    process.pause_past_the_timeout: 2,
    process.second_instance: 2,
    process.zombie: 2,
    kafka.connections_cut: 22,
    kafka.commit_reply_dropped: 14,
    kafka.commit_reply_delayed: 2,
    kafka.commit_never_confirmed: 2,
    kafka.commit_request_twice: 3,
    kafka.checkpoint_ends_in_an_abort: 2,
    kafka.checkpoint_behind_an_open_transaction: 2,
}
#: Taken in turn, two of each list in a round on the disk and one broker.
HALTING = [
    storage.damaged_data_file,
    storage.damaged_deletion_file,
    storage.damaged_manifest,
    storage.scratch_disk_full,
    kafka.broker_killed,
    kafka.broker_paused,
    kafka.checkpoint_compacted,
]
NEEDING_A_RESYNC = [
    kafka.topic_deleted,
    kafka.topic_made_again,
    kafka.partitions_added,
    kafka.checkpoint_deleted,
    kafka.checkpoint_garbage,
    storage.cleanup_during_a_read,
    storage.restored_from_a_backup,
]
ON_S3 = [storage.s3_errors, storage.s3_timeouts, storage.s3_cut_responses]
ON_THREE_BROKERS = [kafka.leader_lost, kafka.coordinator_lost]
EAGER_CLEANER = {"log.cleaner.backoff.ms": 1000}


def plan(seed, number):
    """Where a round runs, and its faults."""
    random = Random(f"plan {seed} {number}")
    faults = random.choices(list(USUAL), list(USUAL.values()), k=45)
    if number % 24 == 5:
        place, extra = "three brokers", ON_THREE_BROKERS * 2
    elif number % 6 == 4:
        place, extra = "s3", ON_S3 * 3
    else:
        turns = (2 * number, 2 * number + 1)
        place, extra = (
            "disk",
            [kinds[turn % len(kinds)] for kinds in (HALTING, NEEDING_A_RESYNC) for turn in turns],
        )
    faults += extra
    random.shuffle(faults)
    return place, [process.kill_in_the_first_snapshot, *faults]


def play(rig, faults):
    """Returns the number of events that the checker has judged."""
    for fault in faults:
        rig.inflict(fault)
        if rig.random.random() < 0.03:
            rig.source.optimize()
    return rig.judge()


def _round(nursery, servers, seed, number, folder):
    place, faults = plan(seed, number)
    with ExitStack() as stack:
        cluster = stack.enter_context(Cluster(3)) if place == "three brokers" else servers("broker")
        s3 = servers("s3") if place == "s3" else None
        rig = stack.enter_context(Rig(nursery, cluster, f"soak{number}", folder, f"{seed} {number}", s3=s3))
        try:
            events = play(rig, faults)
        except Exception:
            with suppress(Exception):
                (folder / "topics.json").write_text(json.dumps(rig.read(timeout=10), default=repr, indent=1))
            raise
        rig.kill()
        own = [topic for topic in rig.admin.list_topics().topics if topic.startswith(rig.topic(""))]
        for deleted in rig.admin.delete_topics(own).values():
            deleted.result()
        return place, rig.struck, events, len(rig.source.history)


class Soak:
    """Each job takes the next round until enough faults have struck, and has servers of its own to harm."""

    def __init__(self, seed, numbers, faults):
        self._seed, self._numbers, self._faults = seed, numbers, faults
        self.struck, self.totals, self.failed = Counter(), Counter(), []
        self._started, self._lock = time.monotonic(), threading.Lock()

    def work(self):
        with Nursery() as nursery, ExitStack() as running:

            @cache
            def servers(kind):
                return running.enter_context(S3() if kind == "s3" else Cluster(1, EAGER_CLEANER))

            for number in self._numbers:
                folder = Path(tempfile.mkdtemp(prefix=f"soak-{self._seed}-{number}-"))
                try:
                    self._count(number, *_round(nursery, servers, self._seed, number, folder))
                    shutil.rmtree(folder)
                except Exception:
                    print(f"{traceback.format_exc()}Round {number} FAILED. See {folder}", flush=True)
                    self.failed.append(number)
                    running.close()  # It may have left the broker harmed.
                    servers.cache_clear()
                if self.struck.total() >= self._faults or len(self.failed) >= 5:
                    break

    def report(self):
        turns = (*HALTING, *NEEDING_A_RESYNC, *ON_S3, *ON_THREE_BROKERS)
        for kind in (process.kill_in_the_first_snapshot, *USUAL, *turns):
            print(f"{self.struck[kind.__name__]:6}  {kind.__name__}")
        totals = self.totals
        print(
            f"Seed {self._seed}: {totals['rounds']} rounds passed and {len(self.failed)} failed. Those that passed "
            f"had {self.struck.total()} faults of {len(self.struck)} kinds, {totals['commits']} commits and "
            f"{totals['events']} events. It took {time.monotonic() - self._started:.0f} s."
        )
        for number in self.failed:
            print(f"To play it again: python -m tests.faults.soak --seed {self._seed} --round {number}")

    def _count(self, number, place, struck, events, commits):
        with self._lock:
            self.struck += struck
            self.totals.update(rounds=1, events=events, commits=commits)
            so_far = f"{self.struck.total()} after {time.monotonic() - self._started:.0f} s"
            print(f"Round {number} ({place}): {struck.total()} faults, {events} events; {so_far}", flush=True)


def main():
    parser = argparse.ArgumentParser(description="Inflicts faults on a connector, and judges its topics.")
    parser.add_argument("--faults", type=int, default=1000, help="go on until at least so many have struck")
    parser.add_argument("--seed", type=int, default=Random().randrange(1 << 32))
    parser.add_argument("--round", type=int, help="play only this round of the seed")
    parser.add_argument("--jobs", type=int, default=2, help="rounds to play at once")
    options = parser.parse_args()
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
