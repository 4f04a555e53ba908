"""Each feature's check fails when the connector or its output is wrong."""

import copy

import pytest

from tests.simulation.driver import Scenario, Simulation
from tests.simulation.features import FEATURES, KEYED
from tests.simulation.history import table_history

pytestmark = pytest.mark.slow


def publish(history, settings):
    return Simulation(history, settings, Scenario(), 1).play()


def without_a_change(published):
    """Loses an event. A bug in the scan would leave the markers in agreement, so they are not checked."""
    twin = copy.deepcopy(published)
    twin.check = lambda **_: None
    records = max(twin.data.values(), key=len)
    records.remove(next(record for record in reversed(records) if record.value))
    return twin


@pytest.mark.parametrize("name", FEATURES)
def test_a_check_misses_no_lost_event(tmp_path, name):
    feature = FEATURES[name]
    history = feature.history(tmp_path, 1, short=True)
    with feature.settings(history) as settings:
        published = publish(history, settings)
        damaged = without_a_change(published)
        feature.check(published, history)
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
    history = table_history(tmp_path, 1, feature.operations, acts=2)
    with pytest.raises(AssertionError, match=complaint):
        feature.check(publish(history, KEYED | wrong), history)


@pytest.mark.parametrize(
    ("name", "topic", "complaint"),
    [("dead_letters", "dead-letter", "one dead letter"), ("schema_changes", "schema", "announced once")],
)
def test_a_check_notices_a_repeat_on_the_connectors_own_topics(tmp_path, name, topic, complaint):
    feature = FEATURES[name]
    history = table_history(tmp_path, 2, feature.operations, acts=2)
    published = publish(history, KEYED | feature.chosen(history))
    feature.check(published, history)
    published.topics[topic].append(published.topics[topic][-1])
    with pytest.raises(AssertionError, match=complaint):
        feature.check(published, history)
