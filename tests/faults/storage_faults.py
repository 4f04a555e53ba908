"""Faults of the storage. The connector either recovers by itself or halts with the cause."""

import shutil
import signal
from datetime import timedelta

import lance

from tests.faults.process_faults import IN_COMMIT, LARGE, ask_for_a_resnapshot, inside, signalling
from tests.support.http_proxy import Cut, Stall, Status


def s3_errors(rig):
    status = rig.random.choice([Status(503), Status(500, "InternalError"), Status(429), Stall(0)])
    _misbehave(rig, status, rig.random.choice([1, 2, 5, 9]))


def s3_timeouts(rig):
    _misbehave(rig, Stall(), rig.random.choice([1, 1, 2]))


def s3_cut_responses(rig):
    _misbehave(rig, Cut(rig.random.random()), rig.random.choice([1, 2, 5, 9]))


def _misbehave(rig, fault, times):
    files = rig.random.choice(
        ["__manifest/_versions", "__manifest/data", "nodes/.*/_versions", "nodes/.*/data"]
    )
    rig.catch_up()
    rig.storage.requests.clear()
    rig.storage.inject(fault, times=times, match=f"GET [^?]*/{files}/")
    rig.source.write(rig.random.choice([None, LARGE]))
    rig.catch_up()
    rig.storage.heal()
    assert any(request.fault for request in rig.storage.requests)


def damaged_data_file(rig):
    return _damage(rig, rig.random.choice(["nodes/*/data/*", "nodes/*/data/*", "__manifest/data/*"]))


def damaged_deletion_file(rig):
    return _damage(rig, "nodes/*/_deletions/*")


def damaged_manifest(rig):
    return _damage(rig, rig.random.choice(["nodes/*", "__manifest"]) + "/_versions/*.manifest")


def _damage(rig, pattern):
    """The next commit's files are cut short, zeroed or scrambled. Put back, they must do."""
    rig.catch_up()
    rig.kill()
    old, stood = set(rig.source.path.glob(pattern)), rig.checkpoint()["lines"]
    rig.source.write(10)
    rig.source.finish()
    whole = {path: path.read_bytes() for path in sorted(set(rig.source.path.glob(pattern)) - old)}
    how, share = rig.random.choice(["cut", "zeroed", "scrambled"]), rig.random.random()
    noise = rig.random.randbytes(1000)
    for path, content in whole.items():
        size = len(content)
        spoilt = {"cut": content[: int(size * share)], "zeroed": bytes(size), "scrambled": noise * size}
        path.write_bytes(spoilt[how][:size])
    if not whole:
        return False
    rig.halts("Restore the damaged file")
    assert rig.checkpoint()["lines"] == stood
    for path, content in whole.items():
        path.write_bytes(content)
    rig.catch_up()


def cleanup_during_a_read(rig):
    """The versions go while a commit is half published. It halts, and `on_gap: resnapshot` gets past."""
    rig.catch_up()
    if not rig.strike(
        inside(rig, IN_COMMIT, 3), signalling(rig, signal.SIGSTOP), cause=lambda: rig.source.write(LARGE)
    ):
        return False
    rig.source.write()
    rig.source.optimize()
    rig.source.finish()
    for dataset in rig.source.graph.datasets.values():
        lance.dataset(dataset.uri).cleanup_old_versions(timedelta(0), delete_unverified=True)
    rig.connector.resume()
    rig.halts("cleanup", "on_gap")
    rig.excused.add("gap")
    rig.start(settings={"on_gap": "resnapshot"})
    rig.catch_up()
    rig.kill()


def restored_from_a_backup(rig):
    """Published commits are gone. It halts, whether or not others have taken their version numbers."""
    rig.at_rest()
    source, backup = rig.source, rig.folder / "backup"
    shutil.copytree(source.path, backup)
    then = source.head
    for _ in range(2):
        source.write()
    rig.catch_up()
    if rig.random.random() < 0.5:
        rig.kill()
    else:
        rig.connector.pause()
    shutil.rmtree(source.path)
    backup.rename(source.path)
    source.go_back_to(then)
    for _ in range(rig.random.choice([0, 2, 3])):
        source.write()
    source.finish()
    rig.start().resume()
    rig.halts("restored", "omnifeed reset --to snapshot")
    rig.reset()


def scratch_disk_full(rig):
    rig.catch_up()
    rig.kill()
    rig.start(sabotage="full_scratch")
    request = ask_for_a_resnapshot(rig)
    rig.halts("scratch", "No space left")
    rig.wait(lambda: rig.caught_up() and request in rig.checkpoint()["requests"], "the resnapshot ended")
