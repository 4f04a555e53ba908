"""Faults of the connector's own process. Each returns False if it missed, or else how often it struck."""

import re
import signal
import time
from contextlib import closing

from omnifeed.connector.settings.load import load_settings
from omnifeed.connector.sinks.kafka.clients import Clients
from omnifeed.connector.sinks.kafka.control import Control
from omnifeed.connector.sinks.kafka.topics import Topics
from omnifeed.connector.state.phases import Trigger
from omnifeed.store.address import is_branch
from tests.faults.kafka_proxy import ADD_PARTITIONS, END_TRANSACTION, INIT_PRODUCER, PRODUCE
from tests.faults.rig import PATIENCE, TRANSACTION_SECONDS
from tests.faults.sources import VIEW

WRITES = (ADD_PARTITIONS, PRODUCE, END_TRANSACTION)
LARGE = 50  # People, which with their edges makes a commit of four transactions or more.

# What the checkpoint says while each kind of work is unfinished.
IN_SNAPSHOT = rb'"open":\{"id":"snapshot:'
IN_CHUNKS = rb'"incremental":\{'
IN_COMMIT = rb'"open":\{"id":"(?!snapshot:|repair:)'


def inside(rig, pattern, most=12):
    """Chooses one of the next requests made while the last checkpoint sent matches `pattern`."""
    nth, matches = rig.nth(most, *WRITES), False

    def when(request):
        nonlocal matches
        if request.api == PRODUCE and b'"recheck":' in request.frame:
            matches = bool(re.search(pattern, request.frame))
        return matches and nth(request)

    return when


def signalling(rig, number):
    """Sends the signal as a request passes, which a killed connector may or may not have got out."""
    arrives = number != signal.SIGKILL or rig.random.random() < 0.5

    def act(request):
        rig.connector.process.send_signal(number)
        request.forward() if arrives else request.hang_up()

    return act


def kill_inside(rig, pattern, cause, over=None, times=4):
    """Kills the connector again and again within one piece of work."""
    for count in range(times):
        act = signalling(rig, signal.SIGKILL)
        if not rig.strike(inside(rig, pattern), act, cause=(lambda: None) if count else cause, over=over):
            return count or False
        rig.kill()
    return times


def kill_at_a_random_time(rig):
    rig.start()
    rig.source.write()
    time.sleep(rig.random.uniform(0, 0.4))
    rig.kill()


def kill_at_a_request(rig):
    """After another kill, that is in the start-up: reading the checkpoint, claiming, fencing."""
    when = rig.nth(8 if rig.connector else 50)
    return rig.strike(when, signalling(rig, signal.SIGKILL)) and rig.kill()


def kill_in_the_first_snapshot(rig):
    """Only as a run's first fault."""
    return kill_inside(rig, IN_SNAPSHOT, rig.source.write)


def kill_in_a_split_commit(rig):
    return kill_inside(rig, IN_COMMIT, lambda: rig.source.write(LARGE))


def kill_in_a_resnapshot(rig):
    rig.catch_up()
    asked = []

    def ask():
        asked.append(ask_for_a_resnapshot(rig))
        rig.source.write()

    def over():
        return rig.caught_up() and asked[0] in rig.checkpoint()["requests"]

    return kill_inside(rig, IN_SNAPSHOT, ask, over, 6)


def ask_for_a_resnapshot(rig, streams=None, where=None):
    """As `omnifeed resnapshot` does, which would also do the work itself when it found the connector dead."""
    if not streams:
        known = rig.checkpoint()["streams"]
        streams = [id for id, stream in known.items() if stream["selected"] and not is_branch(stream["line"])]
    settings = load_settings(flags={"name": rig.name, "kafka.brokers": rig.cluster.brokers}, variables=False)
    with closing(Control(Topics(Clients(settings)))) as control:
        return control.ask(Trigger.SOME_ROWS_ASKED if where else Trigger.RESNAPSHOT_ASKED, streams, where)


def paused_by_an_operator(rig):
    """The pause comes amid large commits. It must hold from when the command returns, and across a kill."""
    rig.at_rest()
    names = [name for name in rig.checkpoint()["lines"] if name]
    names = rig.random.choice([[], names and [rig.random.choice(names)]])

    def run(command):
        child = rig.fork(command, *names)
        assert child.wait(PATIENCE) == 0, child.output()

    def places():
        rig.forget_checkpoint()
        last = rig.read()["checkpoint"][-1].json()["seq"]
        rig.wait(lambda: (rig.checkpoint() or {}).get("seq", -1) >= last, "the checkpoint was read")
        lines = rig.checkpoint()["lines"]
        return {name: (lines[name]["commit"]["id"], lines[name].get("open")) for name in names or lines}

    rig.source.write(LARGE)
    run("pause")
    at_pause = places()
    rig.source.write(LARGE)
    rig.kill()
    rig.start()
    rig.wait(lambda: "omnifeed resume" in rig.connector.output(), "the next instance said that it is paused")
    rig.source.write()
    time.sleep(0.5)
    assert places() == at_pause
    run("resume")
    rig.catch_up()


def kill_in_a_views_install(rig):
    """The new view takes the place of the last."""
    rig.catch_up()
    rig.kill()
    rig.retired |= {f"view.{name}" for name in rig.settings.get("views", ())}
    rig.settings["views"] = {f"v{len(rig.retired)}": VIEW}
    return kill_inside(rig, IN_SNAPSHOT, rig.source.write)


def kill_with_the_commit_under_way(rig):
    """The dead connector's request to commit reaches the broker when its successor is writing."""
    late = []

    def act(request):
        rig.connector.process.send_signal(signal.SIGKILL)
        late.append(request)

    if not rig.strike(rig.nth(1, END_TRANSACTION), act):
        return False
    rig.kill()
    return overtaken_by(rig, late[0])


def overtaken_by(rig, late):
    """Delivers an old request in the middle of a transaction, after events and before their checkpoint."""

    produced = 0

    def when(request):
        nonlocal produced
        produced = 0 if request.api == END_TRANSACTION else produced + (request.api == PRODUCE)
        return produced > 1 and b'"format_version"' in request.frame

    def act(request):
        time.sleep(0.05)  # For the records before this one to be written.
        late.deliver_late()
        request.forward()

    return rig.strike(when, act, cause=lambda: rig.source.write(LARGE))


def sigterm(rig):
    """It must exit with status 0."""
    size = rig.random.choice([None, LARGE])
    act = signalling(rig, signal.SIGTERM)
    if not rig.strike(rig.nth(12 if size else 3, *WRITES), act, cause=lambda: rig.source.write(size)):
        return False
    connector, rig.connector = rig.connector, None
    assert connector.wait() == 0, connector.output()
    assert "Stopped." in connector.output().splitlines()[-1]


def pause_past_the_timeout(rig):
    rig.catch_up()
    if not rig.strike(rig.nth(3, *WRITES), signalling(rig, signal.SIGSTOP)):
        return False
    rig.source.write()
    time.sleep(TRANSACTION_SECONDS + 1)
    rig.connector.resume()
    rig.catch_up()


def second_instance(rig):
    """Two run at once and settle on one. Then one is killed, and the other must carry on."""
    first, second = rig.start(), rig.fork("run")
    rig.source.write(LARGE // 2)
    settle(rig, first, second)
    rig.connector, victim = rig.random.sample([first, second], 2)
    victim.kill()
    rig.source.write()
    rig.catch_up()


def zombie(rig):
    """Paused inside a transaction, it wakes when another has taken over and moved on."""
    rig.catch_up()
    if not rig.strike(rig.nth(3, *WRITES), signalling(rig, signal.SIGSTOP)):
        return False
    sleeper, rig.connector = rig.connector, None
    rig.source.write()
    rig.catch_up()
    rig.source.write()
    sleeper.resume()
    settle(rig, sleeper, rig.connector)
    sleeper.kill()


def settle(rig, *instances):
    """Waits until just one is at work, and has published two commits with nobody fencing anybody."""
    for _ in range(10):
        rig.wait(
            lambda: sum(each.metric("standby") for each in instances) == len(instances) - 1, "one stood by"
        )
        rig.catch_up()
        fencings = rig.proxy.seen[INIT_PRODUCER]
        for _ in range(2):
            rig.source.write()
            rig.catch_up()
        if rig.proxy.seen[INIT_PRODUCER] == fencings:
            assert all(each.process.poll() is None for each in instances)
            return
    raise AssertionError("The instances keep evicting each other.")
