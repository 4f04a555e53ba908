"""Every kind of fault of the soak, at least once. The faults assert how it halts; the checker does the rest."""

from contextlib import closing

import pytest

from tests.faults import kafka_faults as kafka
from tests.faults import process_faults as process
from tests.faults import soak
from tests.faults import storage_faults as storage
from tests.support.kafka import Cluster

RUNS = {
    "kills": [
        process.kill_in_the_first_snapshot,
        process.kill_at_a_request,
        process.kill_in_a_split_commit,
        process.kill_at_a_random_time,
        process.kill_in_a_views_install,
        process.kill_with_the_commit_under_way,
        process.kill_in_a_resnapshot,
        process.sigterm,
    ],
    "pauses and rivals": [process.pause_past_the_timeout, process.second_instance, process.zombie],
    "commits in doubt": [
        kafka.connections_cut,
        kafka.commit_reply_dropped,
        kafka.commit_reply_delayed,
        kafka.commit_never_confirmed,
        kafka.commit_request_twice,
    ],
    "data topics": [kafka.topic_deleted, kafka.topic_made_again, kafka.partitions_added],
    "the checkpoint topic": [
        kafka.checkpoint_ends_in_an_abort,
        kafka.checkpoint_behind_an_open_transaction,
        kafka.checkpoint_garbage,
        kafka.checkpoint_deleted,
    ],
    "files": [
        storage.damaged_data_file,
        storage.damaged_deletion_file,
        storage.damaged_manifest,
        storage.scratch_disk_full,
        storage.restored_from_a_backup,
        storage.cleanup_during_a_read,
    ],
}
ON_ONE_BROKER = [kafka.broker_killed, kafka.broker_paused, kafka.checkpoint_compacted]


@pytest.mark.parametrize("run", RUNS)
def test_nothing_is_lost_or_repeated(rig, run):
    assert soak.play(rig, RUNS[run]) > 200


def test_on_s3_that_fails_stalls_and_cuts_its_responses(make_rig, kafka, s3):
    assert soak.play(make_rig(kafka, s3=s3), soak.ON_S3) > 200


def test_when_the_only_broker_is_killed_paused_and_compacts(make_rig):
    with Cluster(1, soak.EAGER_CLEANER) as cluster, closing(make_rig(cluster)) as rig:
        assert soak.play(rig, ON_ONE_BROKER) > 200


@pytest.mark.timeout(600)
def test_when_three_brokers_lose_a_leader_and_the_coordinator(make_rig):
    with Cluster(3) as cluster, closing(make_rig(cluster)) as rig:
        assert soak.play(rig, soak.ON_THREE_BROKERS) > 200


def test_the_soak_deals_the_same_kinds_and_its_seed_fixes_their_order():
    dealt = {fault for number in range(28) for fault in soak.plan(7, number)[1]}
    assert dealt == {*sum(RUNS.values(), ON_ONE_BROKER), *soak.ON_S3, *soak.ON_THREE_BROKERS}
    assert soak.plan(7, 3) == soak.plan(7, 3) != soak.plan(8, 3)
