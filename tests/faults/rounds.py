"""The kinds of rounds that a soak plays, and the faults that each is dealt."""

from dataclasses import dataclass, field
from random import Random

from tests.faults import branch_faults as branch
from tests.faults import folder_faults as folder
from tests.faults import kafka_faults as kafka
from tests.faults import process_faults as process
from tests.faults import server_faults as server
from tests.faults import shard_faults as shard
from tests.faults import storage_faults as storage
from tests.faults import subscriber_faults as subscriber
from tests.faults import tenant_faults as tenant
from tests.faults import upgrades
from tests.faults.folder_rig import BusyFolderRig, FolderRig
from tests.faults.rig import Rig
from tests.faults.server_faults import ServerRig
from tests.faults.shard_faults import ShardRig

#: Drawn by weight in every round. The quicker a fault, the more often.
USUAL = {
    process.kill_at_a_random_time: 24,
    process.kill_at_a_request: 28,
    process.kill_in_a_split_commit: 7,
    process.kill_in_a_resnapshot: 2,
    process.kill_in_a_views_install: 2,
    process.paused_by_an_operator: 2,
    process.kill_with_the_commit_under_way: 3,
    process.sigterm: 6,
    process.pause_past_the_timeout: 2,
    process.second_instance: 2,
    process.zombie: 2,
    kafka.connections_cut: 22,
    kafka.commit_reply_dropped: 14,
    kafka.commit_reply_delayed: 2,
    kafka.commit_never_confirmed: 2,
    kafka.commit_request_twice: 3,
    kafka.checkpoint_ends_in_an_abort: 2,
    kafka.checkpoint_behind_an_open_transaction: 2,
}
#: Taken in turn, two of each list in a round on the disk and one broker.
HALTING = [
    storage.damaged_data_file,
    storage.damaged_deletion_file,
    storage.damaged_manifest,
    storage.scratch_disk_full,
    kafka.broker_killed,
    kafka.broker_paused,
    kafka.checkpoint_compacted,
]
NEEDING_A_RESYNC = [
    kafka.topic_deleted,
    kafka.topic_deleted_and_filled_again,
    kafka.topic_made_again,
    kafka.partitions_added,
    kafka.checkpoint_deleted,
    kafka.checkpoint_garbage,
    storage.cleanup_during_a_read,
    storage.restored_from_a_backup,
]
ON_S3 = [storage.s3_errors, storage.s3_timeouts, storage.s3_cut_responses]
ON_THREE_BROKERS = [kafka.leader_lost, kafka.coordinator_lost]
EAGER_CLEANER = {"log.cleaner.backoff.ms": 1000}


#: Views need a graph's files.
ON_ANY_SOURCE = {
    fault: weight for fault, weight in USUAL.items() if fault is not process.kill_in_a_views_install
}
ON_A_SERVER = [
    server.server_errors,
    server.server_hangs_up,
    server.server_cuts_replies,
    server.server_cleanup,
]
CLEANUPS = [
    folder.cleanup_while_down,
    folder.cleanup_in_a_large_commit,
    folder.cleanups_race_the_reads,
    folder.cleanup_after_one_write,
    folder.cleanup_past_a_tag,
    subscriber.subscriber_killed_across_cleanups,
]
ON_TABLES = [
    folder.kill_in_snapshots_and_commits,
    folder.kill_in_incremental_snapshots,
    folder.kill_in_a_new_tables_load,
    folder.one_table_held,
    process.paused_by_an_operator,
]
ON_BRANCHES = [branch.kill_in_a_branchs_commit, branch.branches_come_and_go]
ON_SOURCES = [
    tenant.kill_in_a_new_sources_snapshot,
    tenant.source_paused,
    tenant.source_removed,
    tenant.source_damaged,
]
UPGRADES = [upgrades.upgrade_in_a_snapshot, upgrades.upgrade_in_a_large_commit, upgrades.upgrade_at_rest]
BEFORE_AN_UPGRADE = [process.kill_in_a_split_commit, kafka.commit_reply_dropped, kafka.connections_cut]
ON_SHARDS = [
    shard.worker_killed,
    shard.owner_killed_in_the_shards,
    shard.worker_paused_before_init,
    shard.worker_paused_after_init,
]
UNDER_SHARDS = [shard.broker_killed_in_the_shards]  # These harm the broker.
ON_RAY = [shard.node_killed, shard.cluster_killed]
STORAGE_ORDER = {"snapshot.order": "storage"}

#: A soak goes through these again and again.
CYCLE = (
    *("graph", "LanceDB", "server", "tables", "graph upgrade"),
    *("graph", "LanceDB on S3", "tables in storage order", "tables upgrade", "graph"),
    *("shards", "shards on Ray", "branches", "many sources"),
)


@dataclass
class Round:
    kind: str
    faults: list
    rig: type = Rig
    settings: dict = field(default_factory=dict)
    s3: bool = False
    brokers: int = 1
    ray: bool = False


def plan(seed, number):
    random, kind = Random(f"plan {seed} {number}"), CYCLE[number % len(CYCLE)]
    cycle = number // len(CYCLE)

    def dealt(own, usual=ON_ANY_SOURCE, count=15):
        faults = [*random.choices(list(usual), list(usual.values()), k=count), *own]
        return random.sample(faults, len(faults))

    first = process.kill_in_the_first_snapshot
    match kind:
        case "graph":
            nth = cycle * CYCLE.count(kind) + CYCLE[: number % len(CYCLE)].count(kind)
            if nth % 24 == 2:
                return Round(
                    "graph on three brokers", [first, *dealt(ON_THREE_BROKERS * 2, USUAL, 45)], brokers=3
                )
            if nth % 6 == 1:
                return Round("graph on S3", [first, *dealt(ON_S3 * 3, USUAL, 45)], s3=True)
            turns = (2 * nth, 2 * nth + 1)
            own = [kinds[turn % len(kinds)] for kinds in (HALTING, NEEDING_A_RESYNC) for turn in turns]
            return Round(kind, [first, *dealt(own, USUAL, 45)])
        case "LanceDB" | "LanceDB on S3":
            return Round(kind, [first, *dealt(CLEANUPS * 2)], BusyFolderRig, s3=kind.endswith("S3"))
        case "server":
            return Round(kind, [first, *dealt(ON_A_SERVER * 2)], ServerRig)
        case "tables" | "tables in storage order":
            settings = STORAGE_ORDER if kind.endswith("order") else {}
            return Round(kind, [first, *dealt(ON_TABLES * 2)], FolderRig, settings)
        case "branches":
            return Round(kind, [first, *dealt(ON_BRANCHES * 4)], branch.BranchRig)
        case "many sources":
            usual = {
                fault: USUAL[fault] for fault in ON_ANY_SOURCE if fault is not process.kill_in_a_resnapshot
            }
            return Round(kind, dealt(ON_SOURCES * 2, usual), tenant.TenantRig)
        case "shards":
            return Round(kind, [first, *dealt(ON_SHARDS * 3 + UNDER_SHARDS, count=0)], ShardRig)
        case "shards on Ray":
            return Round(kind, dealt((ON_SHARDS + ON_RAY) * 2, count=0), ShardRig, s3=True, ray=True)
        case _:
            upgrade = UPGRADES[(cycle + kind.startswith("tables")) % len(UPGRADES)]
            faults = [upgrades.start_the_older_release, *BEFORE_AN_UPGRADE, upgrade, *dealt([], count=8)]
            return Round(kind, faults, FolderRig if kind.startswith("tables") else Rig)


def play(rig, faults):
    """Returns the number of events that the checker has judged."""
    for fault in faults:
        rig.inflict(fault)
        if rig.random.random() < 0.03:
            rig.source.optimize()
    return rig.judge()
