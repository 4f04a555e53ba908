"""Faults of a connector that follows a LanceDB folder."""

import signal
import time
from datetime import timedelta

from tests.faults.folders import RETENTION_SECONDS
from tests.faults.kafka_faults import configure
from tests.faults.process_faults import (
    IN_CHUNKS,
    IN_COMMIT,
    IN_SNAPSHOT,
    LARGE,
    ask_for_a_resnapshot,
    inside,
    kill_inside,
    signalling,
)

_MET_A_GAP = "since its changes at commit"


def kill_in_snapshots_and_commits(rig):
    """Two tables are published again, while large and small commits come to all."""
    rig.catch_up()
    asked = []

    def ask():
        asked.append(ask_for_a_resnapshot(rig, rig.random.sample(sorted(rig.source.heads), 2)))
        for _ in range(2):
            rig.source.write(LARGE)

    def over():
        return rig.caught_up() and asked[0] in rig.checkpoint()["requests"]

    struck = kill_inside(rig, IN_SNAPSHOT + b"|" + IN_COMMIT, ask, over)
    rig.wait(over, "the resnapshot ended")
    return struck


def kill_in_incremental_snapshots(rig):
    """One table is published again in chunks, and another by a condition, while commits come to all."""
    rig.catch_up()
    rig.kill()
    rig.settings["snapshot.incremental"], asked = True, []

    def ask():
        whole, some = rig.random.sample(sorted(rig.source.heads), 2)
        asked.append(ask_for_a_resnapshot(rig, [whole]))
        asked.append(ask_for_a_resnapshot(rig, [some], "id IS NOT NULL"))
        for _ in range(2):
            rig.source.write(LARGE)

    def over():
        return rig.caught_up() and set(asked) <= set(rig.checkpoint()["requests"])

    struck = kill_inside(rig, IN_CHUNKS, ask, over)
    rig.wait(over, "the incremental snapshots ended")
    rig.kill()
    del rig.settings["snapshot.incremental"]
    return struck


def kill_in_a_new_tables_load(rig):
    def load():
        rig.source.add_table(3 * LARGE)
        rig.source.write()

    rig.catch_up()
    return kill_inside(rig, IN_COMMIT, load, times=3)


def one_table_held(rig):
    """A row in the middle of a large commit exceeds its topic's limit. The other tables go on, also after a kill."""
    rig.catch_up()
    rig.kill()
    source, name = rig.source, rig.random.choice(sorted(rig.source.heads))
    configure(rig, rig.topic(f"table.{name}"), {"max.message.bytes": "200000"})
    large = rig.random.randrange(10, LARGE)
    rows = [{"id": 1000 + n, "n": 0, "note": "x" * (300_000 if n == large else 1)} for n in range(LARGE)]
    source.apply(name, lambda table: table.add(rows))
    source.apply(name, lambda table: table.delete("id >= 1000"))

    def others_caught_up():
        lines = source.idle and rig.checkpoint()["lines"]
        return lines and {n for n, head in source.heads.items() if int(lines[n]["commit"]["id"]) < head} == {
            name
        }

    for _ in range(2):
        rig.kill()
        rig.start(settings={"on_halt": "hold"})
        source.write(LARGE)
        rig.wait(lambda: "has halted" in rig.connector.output() and others_caught_up(), "the others went on")
    configure(rig, rig.topic(f"table.{name}"), {"max.message.bytes": "1000000"})
    rig.catch_up()
    rig.kill()


def cleanup_while_down(rig):
    rig.catch_up()
    rig.kill()
    rig.source.write(LARGE)
    return _outrun(rig, rig.start)


def cleanup_in_a_large_commit(rig):
    """The connector is paused with the commit half published."""
    rig.catch_up()
    pause = signalling(rig, signal.SIGSTOP)
    if not rig.strike(inside(rig, IN_COMMIT, 3), pause, cause=lambda: rig.source.write(LARGE)):
        return False
    return _outrun(rig, rig.connector.resume)


def cleanup_after_one_write(rig):
    """Only the next version survives, so nothing may be lost."""
    name = _down_with_one_table(rig)
    rig.source.apply(name, lambda table: table.update(_first_row(table), values_sql={"n": "n + 1"}))
    return _cleaned_up(rig, name, "nothing is lost")


def cleanup_past_a_tag(rig):
    name = _down_with_one_table(rig)
    rig.source.apply(name, lambda table: table.tags.create("kept", table.version))
    for _ in range(2):
        rig.source.apply(name, lambda table: table.update(_first_row(table), values_sql={"n": "n + 1"}))
    struck = _cleaned_up(rig, name, "their net change is published")
    rig.source.apply(name, lambda table: table.tags.delete("kept"))
    return struck


def _down_with_one_table(rig):
    rig.catch_up()
    rig.kill()
    return rig.random.choice(sorted(rig.source.heads))


def _first_row(table):
    return f"id = {table.head(1)['id'][0]}"


def _cleaned_up(rig, name, words):
    """Keeps the head and any tagged version. It has struck only if the connector says these words."""
    spare_tags = {"retain_versions": 1, "error_if_tagged_old_versions": False}
    rig.source.apply(name, lambda table: table.to_lance().cleanup_old_versions(timedelta(0), **spare_tags))
    rig.source.finish()
    rig.start()
    rig.source.write()
    rig.catch_up()
    return words in rig.connector.output()


def cleanups_race_the_reads(rig):
    """The writers never rest and keep almost no version, so files vanish while the connector reads them."""
    rig.at_rest()
    source, said = rig.source, len(rig.connector.output())
    source.retention, usual = timedelta(milliseconds=50), source.retention
    for _ in range(8):
        source.write(rig.random.choice([None, LARGE]))
        source.optimize()
    rig.catch_up()
    source.retention = usual
    return _MET_A_GAP in rig.connector.output()[said:]


def _outrun(rig, go_on):
    """Lets the unpublished versions expire and removes them. It has struck only if the connector met a gap."""
    said = len(rig.connector.output()) if rig.connector else 0
    rig.source.write()
    rig.source.finish()
    time.sleep(RETENTION_SECONDS)
    rig.source.optimize()
    rig.source.finish()
    go_on()
    rig.source.write()
    rig.catch_up()
    return _MET_A_GAP in rig.connector.output()[said:]
