"""One topic is deleted, and `omnifeed resnapshot` fills it again while things go wrong."""

from unittest.mock import patch

import pytest

from omnifeed.connector.ops import resnapshot
from omnifeed.connector.sinks.kafka.checkpoints import require_checkpoint
from tests.simulation.driver import Simulation
from tests.simulation.features import KEYED, Plain
from tests.simulation.history import table_history
from tests.simulation.instance import Instance
from tests.simulation.scenarios import SCENARIOS
from tests.simulation.test_scenarios import SEEDS
from tests.support.kafka import admin, read_topic

pytestmark = pytest.mark.slow

_TOPIC = "crm.table.a"


class Refilling(Simulation):
    """The topic goes before the last act. The operator repeats the command until the checkpoint has the new one."""

    erased = _command = None
    commands = 0

    def start(self):
        if self.erased is None:
            return super().start()
        with self.operating() as (topics, _), patch.object(resnapshot, "stand_in") as stand_in:
            checkpoint = require_checkpoint(topics)
            if not resnapshot.refill_deleted_topics(self._settings, topics, checkpoint, checkpoint.streams):
                return super().start()
        *_, scope, reset = stand_in.call_args.args
        self._command = Instance(
            self.model, self._settings, self._metrics, self.rng, scope=scope, reset=reset
        )
        self.commands += 1
        self.instances.append(self._command)
        return self._command

    def let_run(self, instance):
        super().let_run(instance)
        if instance is self._command and not instance.is_polling:
            self.stop(instance)
            self.start()

    def _before(self, write):
        """The other tests have the faults before the deletion."""
        return None if self.erased is None else super()._before(write)

    def _begin_next_act(self):
        super()._begin_next_act()
        if self.act == len(self._history) - 1:
            self._kill_all()
            with self.operating():
                self.erased = read_topic(self.model.brokers, _TOPIC)
                admin(self.model.brokers).delete_topics([_TOPIC])[_TOPIC].result()
            self.start()


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("trouble", ["crash_everywhere", "late_commits"])
@pytest.mark.parametrize("incremental", [False, True])
def test_only_the_deleted_topic_is_filled_again(tmp_path, incremental, trouble, seed):
    history = table_history(tmp_path, seed, ("upsert", "delete", "update"), acts=2)
    run = Refilling(history, KEYED | {"snapshot.incremental": incremental}, SCENARIOS[trouble](), seed)
    published = run.play()
    assert run.commands > (trouble == "crash_everywhere")
    versions = history.versions["a"]
    assert published.replay("table.a") == {row["id"]: row for row in versions[max(versions)]}
    assert not any(event["source"].get("reason") for event in published.events("table.b"))
    published.data["table.a"][:0] = run.erased
    Plain().check(published, history)
