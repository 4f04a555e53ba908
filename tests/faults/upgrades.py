"""Replaces an older release with this checkout in the middle of a round, and kills it while it migrates."""

import os
import signal

from omnifeed.connector.state.codec import FORMAT_VERSION
from tests.faults.kafka_proxy import END_TRANSACTION, PRODUCE
from tests.faults.process_faults import (
    IN_COMMIT,
    IN_SNAPSHOT,
    LARGE,
    ask_for_a_resnapshot,
    inside,
    signalling,
)

VARIABLE = "TEST_OLDER_OMNIFEED"
#: The path of the `omnifeed` command of release 0.1, which writes checkpoint format 1.
OLDER = os.environ.get(VARIABLE)


def start_the_older_release(rig):
    """Only as a round's first step. It is no fault, so it is not counted."""
    rig.program = OLDER
    rig.start()
    return 0


def upgrade_in_a_snapshot(rig):
    rig.catch_up()
    asked = ask_for_a_resnapshot(rig)
    return _upgrade_inside(
        rig, IN_SNAPSHOT, over=lambda: rig.caught_up() and asked in rig.checkpoint()["requests"]
    )


def upgrade_in_a_large_commit(rig):
    rig.catch_up()
    return _upgrade_inside(rig, IN_COMMIT, cause=lambda: rig.source.write(LARGE))


def upgrade_at_rest(rig):
    rig.catch_up()
    return _upgrade(rig)


def _upgrade_inside(rig, pattern, **how):
    """The release is killed once it has committed part of the work."""
    within = inside(rig, pattern + rb'.*"counts":\{"', 1)

    def act(request):
        request.forward_and_hold_reply(lambda: rig.connector.process.send_signal(signal.SIGKILL))

    if not rig.strike(lambda request: within(request) and request.api == END_TRANSACTION, act, **how):
        return False
    rig.connector.wait()
    rig.wait(lambda: (open := rig.checkpoint()["open"]) and open["counts"], "its checkpoint could be read")
    return _upgrade(rig)


def _upgrade(rig):
    """Twice the migration is cut short. The third time, its request to commit may or may not get out."""
    rig.kill()
    assert rig.checkpoint()["format_version"] == 1
    rig.program = None
    for api, act in (
        *interruptions(lambda: rig.connector),
        (END_TRANSACTION, signalling(rig, signal.SIGKILL)),
    ):
        assert rig.strike(migrating(api), act, over=lambda: False)
        rig.kill()
    rig.catch_up()
    assert rig.checkpoint()["format_version"] == FORMAT_VERSION


def migrating(api):
    """Chooses the first request to this API from the one on that carries a record of the present format."""
    begun = False

    def when(request):
        nonlocal begun
        begun = begun or (request.api == PRODUCE and b'"format_version":%d' % FORMAT_VERSION in request.frame)
        return begun and request.api == api

    return when


def interruptions(connector):
    """For `migrating`: a kill as the new records are written, and one before the request to commit gets out."""

    def kill(then):
        def act(request):
            connector().process.send_signal(signal.SIGKILL)
            then(request)

        return act

    return (PRODUCE, kill(lambda request: request.forward())), (
        END_TRANSACTION,
        kill(lambda request: request.hang_up()),
    )
