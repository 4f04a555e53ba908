"""Every kind of fault of the soak, at least once. The faults assert how it halts; the checker does the rest."""

from contextlib import closing

import pytest

from tests.faults import folder_faults as folder
from tests.faults import kafka_faults as kafka
from tests.faults import process_faults as process
from tests.faults import rounds, upgrades
from tests.faults import storage_faults as storage
from tests.faults import subscriber_faults as subscriber
from tests.faults.branch_faults import BranchRig
from tests.faults.folder_rig import BusyFolderRig, FolderRig
from tests.faults.server_faults import ServerRig
from tests.faults.shard_faults import ShardRig
from tests.faults.tenant_faults import TenantRig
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
    "pauses and rivals": [
        process.pause_past_the_timeout,
        process.second_instance,
        process.zombie,
        process.paused_by_an_operator,
    ],
    "commits in doubt": [
        kafka.connections_cut,
        kafka.commit_reply_dropped,
        kafka.commit_reply_delayed,
        kafka.commit_never_confirmed,
        kafka.commit_request_twice,
    ],
    "data topics": [
        kafka.topic_deleted,
        kafka.topic_deleted_and_filled_again,
        kafka.topic_made_again,
        kafka.partitions_added,
    ],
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
    assert rounds.play(rig, RUNS[run]) > 200


def test_on_s3_that_fails_stalls_and_cuts_its_responses(make_rig, kafka, s3):
    assert rounds.play(make_rig(kafka, s3=s3), rounds.ON_S3) > 200


def test_when_the_only_broker_is_killed_paused_and_compacts(make_rig):
    with Cluster(1, rounds.EAGER_CLEANER) as cluster, closing(make_rig(cluster)) as rig:
        assert rounds.play(rig, ON_ONE_BROKER) > 200


@pytest.mark.timeout(600)
@pytest.mark.systems
def test_when_three_brokers_lose_a_leader_and_the_coordinator(make_rig):
    with Cluster(3) as cluster, closing(make_rig(cluster)) as rig:
        assert rounds.play(rig, rounds.ON_THREE_BROKERS) > 200


def test_a_busy_lancedb_folder_needs_no_operator(make_rig, kafka):
    faults = [
        folder.cleanup_after_one_write,
        folder.cleanup_past_a_tag,
        folder.cleanup_in_a_large_commit,
        folder.cleanups_race_the_reads,
        subscriber.subscriber_killed_across_cleanups,
        process.kill_in_a_split_commit,
    ]
    assert rounds.play(make_rig(kafka, BusyFolderRig), faults) > 200


def test_a_busy_lancedb_folder_on_s3_needs_no_operator(make_rig, kafka, s3):
    faults = [process.kill_at_a_request, folder.cleanup_while_down]
    assert rounds.play(make_rig(kafka, BusyFolderRig, s3=s3), faults) > 200


def test_through_a_server_that_fails(make_rig, kafka):
    faults = [process.kill_in_the_first_snapshot, *rounds.ON_A_SERVER]
    assert rounds.play(make_rig(kafka, ServerRig), faults) > 200


def test_tables_that_take_turns(make_rig, kafka):
    rig = make_rig(kafka, FolderRig)
    rig.settings |= rounds.STORAGE_ORDER
    assert rounds.play(rig, rounds.ON_TABLES) > 200


def test_branches_that_come_and_go(make_rig, kafka):
    assert rounds.play(make_rig(kafka, BranchRig), rounds.ON_BRANCHES) > 200


def test_sources_that_are_added_removed_and_damaged(make_rig, kafka):
    assert rounds.play(make_rig(kafka, TenantRig), rounds.ON_SOURCES) > 200


def test_shards_whose_workers_and_owner_are_killed_and_paused(make_rig, kafka):
    assert rounds.play(make_rig(kafka, ShardRig), rounds.ON_SHARDS) > 1000


@pytest.mark.timeout(900)
@pytest.mark.systems
def test_shards_whose_broker_is_killed_again_and_again(make_rig):
    with Cluster() as cluster, closing(make_rig(cluster, ShardRig)) as rig:
        assert rounds.play(rig, rounds.UNDER_SHARDS) > 700


def test_the_soak_deals_the_same_kinds_and_its_seed_fixes_their_order():
    dealt = {fault for number in range(3 * len(rounds.CYCLE)) for fault in rounds.plan(7, number).faults}
    assert dealt == {
        *sum(RUNS.values(), ON_ONE_BROKER),
        *(*rounds.ON_S3, *rounds.ON_THREE_BROKERS, *rounds.ON_A_SERVER, *rounds.ON_TABLES, *rounds.CLEANUPS),
        *(upgrades.start_the_older_release, *rounds.UPGRADES),
        *(*rounds.ON_SHARDS, *rounds.UNDER_SHARDS, *rounds.ON_RAY, *rounds.ON_BRANCHES),
        *rounds.ON_SOURCES,
    }
    assert rounds.plan(7, 3) == rounds.plan(7, 3) != rounds.plan(8, 3)


def test_the_rounds_that_every_soak_plays_are_of_every_kind():
    kinds = [rounds.plan(7, number).kind for number in range(300)]
    assert set(kinds[: len(rounds.CYCLE)]) == set(kinds)
