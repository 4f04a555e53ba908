"""The checker must fail: on connectors that are broken on purpose, and on topics that are tampered with."""

import json
import signal
from dataclasses import replace

import pytest

from tests.faults.checker import Violation, judge
from tests.faults.kafka_faults import commit_request_twice
from tests.faults.kafka_proxy import END_TRANSACTION
from tests.faults.process_faults import LARGE
from tests.faults.sources import KNOWS, PERSON


@pytest.mark.parametrize(
    ("sabotage", "rule"),
    [(None, None), ("checkpoint_after_the_commit", "once"), ("checkpoint_before_the_commit", "seq")],
)
def test_a_kill_at_a_commit_is_harmless_only_with_the_checkpoint_in_the_transaction(rig, sabotage, rule):
    def kill():
        rig.connector.process.send_signal(signal.SIGKILL)

    def act(request):
        return kill() if rule == "seq" else request.forward_and_hold_reply(kill)

    rig.start(sabotage=sabotage)
    assert rig.judge() > 200
    assert rig.strike(rig.nth(1, END_TRANSACTION), act, cause=lambda: rig.source.write(LARGE))
    rig.connector.wait()
    rig.kill()
    assert _verdict(rig.judge) == rule


def test_a_producer_that_is_kept_after_sending_a_commit_twice_repeats_events(rig):
    rig.start(sabotage="producer_never_renewed")

    def run():
        rig.catch_up()
        rig.inflict(commit_request_twice)
        rig.judge()

    # The order in which a transaction's records go out decides whether a late commit can do harm.
    assert any(_verdict(run) for _ in range(10))


def test_each_rule_catches_its_own_kind_of_tampering(rig):
    rig.catch_up()
    for _ in range(2):
        rig.source.write(LARGE)
    rig.catch_up()
    topics, history, head = rig.read(), rig.source.history, rig.source.head
    people, markers = topics[PERSON], [record.json() for record in topics["transaction"]]
    update = next(r for r in people if r.value and r.json()["op"] == "u")
    tombstone = next(r for r in people if r.value is None)
    rig.kill()
    rig.source.write()
    rig.source.finish()

    def verdict(people=people, markers=markers, head=head):
        return _verdict(lambda: judge({PERSON: people, KNOWS: topics[KNOWS]}, markers, history, head))

    def with_update(*records):
        return [new for old in people for new in (records if old is update else [old])]

    def altered(side):
        event = update.json()
        event[side]["age"] += 1
        return replace(update, value=json.dumps(event).encode())

    assert verdict() is None
    assert verdict(with_update(update, update)) == "once"
    assert verdict(with_update()) == "seq"
    assert verdict([update, *with_update()]) == "order"
    assert verdict(with_update(replace(update, partition=9))) == "order"
    assert verdict([record for record in people if record is not tombstone]) == "tombstones"
    assert verdict(with_update(altered("before"))) == "images"
    assert verdict(with_update(altered("after"))) == "source"
    assert verdict(markers=markers[:-1]) == "markers"
    assert verdict(markers=[*markers[:-1], markers[-1] | {"event_count": 1}]) == "markers"
    assert verdict(head=rig.source.head) == "complete"


def _verdict(judging):
    try:
        judging()
    except Violation as violation:
        return violation.rule
    return None
