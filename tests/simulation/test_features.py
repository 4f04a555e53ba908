"""Each feature's check passes with and without faults, and fails when the connector or its output is wrong."""

import copy
import random

import pytest

from tests.simulation.driver import publish
from tests.simulation.features import FEATURES, Plain
from tests.simulation.history import History
from tests.simulation.kafka import Fault, Kind, Model
from tests.simulation.kafka.faults import once

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module", params=FEATURES)
def case(request, tmp_path_factory):
    """A feature, its history, and its settings."""
    feature = FEATURES[request.param]
    history = History(tmp_path_factory.mktemp("history"), 1, feature.operations)
    with feature.settings() as settings:
        yield feature, history, settings


def crashing_at(numbers):
    return lambda write: Fault.CRASH if write.number in numbers and write.kind is not Kind.MARKER else None


def without_a_change(published):
    """Loses an event. A bug in the scan would leave the markers in agreement, so they are not checked."""
    twin = copy.deepcopy(published)
    twin.check = lambda **_: None
    records = max(twin.data.values(), key=len)
    records.remove(next(record for record in reversed(records) if record.value))
    return twin


def test_a_feature_is_exact_across_crashes_and_its_check_misses_no_lost_event(case):
    feature, history, settings = case
    model = Model()
    model.writes.hook = crashing_at(random.Random(1).sample(range(10, 120), 6))
    published = publish(history, settings, model)
    damaged = without_a_change(published)
    feature.check(published, history)
    assert sum(write.kind is Kind.INIT for write in model.writes.attempted) > len(history)
    with pytest.raises(AssertionError):
        feature.check(damaged, history)


@pytest.mark.parametrize(
    ("name", "wrong", "complaint"),
    [
        ("filters", {"select.where": {"a": "tag != 'b'"}}, "lacks"),
        ("masks", {"select.mask": ["a.secret"]}, "a leak in table.b"),
        ("routing", {"kafka.partition_by": {"a": ["n"], "b": ["n"]}}, "wrong partition"),
        ("plain", {"select.ops": ["insert", "update"]}, "differs from version"),
    ],
)
def test_a_check_notices_a_connector_that_does_something_else(tmp_path, name, wrong, complaint):
    feature = FEATURES[name]
    history = History(tmp_path, 1, feature.operations, acts=2)
    with pytest.raises(AssertionError, match=complaint):
        feature.check(publish(history, wrong, Model()), history)


@pytest.mark.parametrize(
    ("name", "topic", "complaint"),
    [("dead letters", "dead-letter", "one dead letter"), ("schema changes", "schema", "announced once")],
)
def test_a_check_notices_a_repeat_on_the_connectors_own_topics(tmp_path, name, topic, complaint):
    feature = FEATURES[name]
    history = History(tmp_path, 2, feature.operations, acts=2)
    published = publish(history, feature.chosen(), Model())
    feature.check(published, history)
    published.topics[topic].append(published.topics[topic][-1])
    with pytest.raises(AssertionError, match=complaint):
        feature.check(published, history)


@pytest.fixture(scope="module")
def short(tmp_path_factory):
    return History(tmp_path_factory.mktemp("short"), 1, ("upsert", "delete"), names="a", acts=2)


def test_a_crash_at_any_write_loses_and_repeats_nothing(short):
    undisturbed = Model()
    publish(short, {}, undisturbed)
    numbers = [write.number for write in undisturbed.writes.attempted if write.kind is not Kind.MARKER]
    assert len(numbers) > 20
    for number in numbers:
        model = Model()
        model.writes.hook = crashing_at([number])
        Plain().check(publish(short, {}, model), short)


@pytest.mark.parametrize("fault", [Fault.LOSE, Fault.LOSE_REPLY, Fault.DELAY])
def test_a_commit_in_doubt_is_published_once(short, fault):
    model, spoil = Model(), once(fault, lambda write: write.kind is Kind.COMMIT)

    def hook(write):
        if write.kind is Kind.APPEND:  # The worst moment: it would end the next transaction half done.
            model.deliver_late()
        return spoil(write)

    model.writes.hook = hook
    Plain().check(publish(short, {}, model), short)
    assert sum(write.kind is Kind.INIT for write in model.writes.attempted) == len(short) + 1


def test_a_transaction_whose_abort_markers_were_lost_is_not_published(short):
    model, crash = Model(), once(Fault.CRASH, lambda write: write.kind is Kind.COMMIT and write.number > 25)

    def hook(write):
        earlier = [each.kind for each in model.writes.attempted if each.kind is not Kind.MARKER]
        is_lost = write.kind is Kind.MARKER and earlier[-1] is Kind.INIT and "table" in write.subject
        return Fault.LOSE if is_lost else crash(write)

    model.writes.hook = hook
    Plain().check(publish(short, {}, model), short)
    assert any(write.kind is Kind.ABORT for write in model.writes.attempted)
