"""The running service as an operator sees it: signals, probes, standby, and brokers that are down."""

import signal
from itertools import pairwise

from confluent_kafka import Producer

from omnifeed.connector.runtime import service
from omnifeed.connector.runtime.session import Scope
from omnifeed.connector.settings.load import load_settings
from omnifeed.connector.sinks.kafka.errors import KafkaUnreachable
from omnifeed.connector.telemetry.metrics import Metrics
from omnifeed.store.clock import Clock
from tests.faults.kafka_proxy import END_TRANSACTION, INIT_PRODUCER, PRODUCE
from tests.faults.process_faults import IN_COMMIT, IN_SNAPSHOT, LARGE, kill_inside
from tests.faults.sources import PlayedGraph
from tests.support.http_proxy import Status
from tests.support.processes import signal_another_thread, wait_until
from tests.support.writer import GraphWriter


def owner(rig):
    return rig.read()["control"][-1].json()


def is_ready(connector):
    return connector.get("/readyz") == (200, "ok\n")


def go_down(rig):
    rig.proxy.down = True
    rig.proxy.cut()


def test_a_recorded_graph_plays_live_through_kills_in_its_snapshot_and_in_split_commits(
    make_rig, kafka, recorded
):
    source = PlayedGraph(recorded("basics"))
    rig = make_rig(kafka, source=source)
    rig.settings["kafka.max_transaction_events"] = 2
    for _ in range(3):
        source.write()
    assert kill_inside(rig, IN_SNAPSHOT, source.write, times=3)
    in_commits = 0
    while not source.ended:
        in_commits += kill_inside(rig, IN_COMMIT, source.write, times=1)
    assert in_commits >= 2
    assert rig.judge() > 40


def test_a_second_instance_fences_the_first_which_stands_by_and_takes_over_when_it_dies(rig):
    rig.settings["takeover_after"] = "3s"
    rig.catch_up()
    first, rig.connector = rig.connector, None
    second = rig.start()
    rig.wait(lambda: first.metric("standby") == 1, "the first stood by")
    assert f"process {second.process.pid} " in first.output()
    assert is_ready(first)
    rig.source.write()
    rig.catch_up()
    rig.wait(lambda: second.metric("commits_total") or first.metric("commits_total"), "it was counted")
    second.kill()
    rig.connector = first
    rig.source.write()
    rig.judge()
    assert first.metric("standby") == 0
    assert owner(rig)["pid"] == first.process.pid


def test_sigterm_hands_over_to_a_standby_at_once(rig):
    rig.settings["takeover_after"] = "1h"
    rig.catch_up()
    first, second = rig.connector, rig.fork("run")
    rig.wait(lambda: first.metric("standby") == 1 and is_ready(second), "the first stood by")
    second.process.send_signal(signal.SIGTERM)
    assert second.wait() == 0
    rig.source.write()
    rig.judge()
    first.process.send_signal(signal.SIGTERM)
    assert first.wait() == 0
    assert (owner(rig)["pid"], owner(rig)["state"]) == (first.process.pid, "stopped")


def test_sigterm_stops_it_whichever_thread_receives_it(rig):
    rig.at_rest()
    signal_another_thread(rig.connector.process.pid, signal.SIGTERM)
    assert rig.connector.wait(30) == 0
    assert owner(rig)["state"] == "stopped"


def test_an_instance_on_another_graph_is_refused_before_it_fences(rig, recorded):
    rig.settings["kafka.client"] = {}  # With the usual timeout, the first has no cause to renew its producer.
    rig.catch_up()
    fencings = rig.proxy.seen[INIT_PRODUCER]
    other = rig.fork("run", settings={"source.uri": str(recorded("basics").graph)})
    assert other.wait() == 3
    assert "belongs to another graph" in other.output()
    assert rig.proxy.seen[INIT_PRODUCER] == fencings
    assert {record.json()["pid"] for record in rig.read()["control"]} == {rig.connector.process.pid}
    rig.source.write()
    rig.judge()


def test_while_the_brokers_are_down_it_is_healthy_unready_and_lagging_and_then_goes_on(rig):
    connector = rig.start(sabotage="impatient")
    rig.catch_up()
    rig.wait(lambda: is_ready(connector), "it was ready")
    go_down(rig)
    for behind in (1, 2):
        rig.source.write()
        rig.wait(lambda: connector.metric("lag_commits") == behind, "the lag grew")  # noqa: B023
    lag = connector.metric("lag_seconds")
    rig.wait(lambda: connector.metric("errors_total", kind="kafka") >= 2, "it tried again")
    assert connector.metric("lag_seconds") > lag > 0
    assert connector.get("/readyz") == (503, "Kafka is unreachable\n")
    assert connector.get("/healthz") == (200, "ok\n")
    assert connector.output().count("omnifeed keeps trying") == 1
    rig.proxy.down = False
    rig.judge()
    rig.wait(lambda: is_ready(connector) and not connector.metric("lag_seconds"), "it was ready again")


def test_a_start_without_brokers_waits_for_them_and_can_be_stopped(rig):
    go_down(rig)
    stopped, patient = rig.fork("run", sabotage="impatient"), rig.start(sabotage="impatient")
    for each in (stopped, patient):
        each.wait_until(lambda: "omnifeed keeps trying" in each.output(), "it failed")  # noqa: B023
    assert patient.get("/readyz")[0] == 503
    stopped.process.send_signal(signal.SIGTERM)
    assert stopped.wait() == 0
    rig.proxy.down = False
    rig.judge()


def test_once_gives_up_when_the_brokers_go_in_the_middle_of_a_commit(rig):
    rig.proxy.trap(lambda request: request.api == END_TRANSACTION, lambda _: go_down(rig))
    once = rig.fork("run", "--once", sabotage="impatient")
    assert once.wait() == 4
    assert rig.proxy.down
    assert "Check the brokers" in once.output().splitlines()[-1]
    rig.proxy.down = False
    rig.judge()


def test_a_producer_whose_start_timed_out_does_not_fence_its_successor(rig):
    rig.settings["kafka.client"] = {}
    trap = rig.proxy.trap(lambda r: r.api == INIT_PRODUCER, lambda r: r.hang_up(), once=False)
    connector = rig.start(sabotage="impatient")
    rig.wait(lambda: "Cannot start transactions" in connector.output(), "the start timed out")
    rig.proxy.disarm(trap)
    rig.judge()
    assert connector.metric("transactions_total", outcome="fenced") == 0


def test_a_record_that_lands_behind_the_checkpoint_that_was_read_is_not_written_over(rig):
    rig.catch_up()
    rig.kill()
    rig.start().wait_ready()
    producer = Producer({"bootstrap.servers": rig.cluster.brokers})
    producer.produce(rig.topic("checkpoint"), b"{}", b"checkpoint")
    assert producer.flush(60) == 0
    rig.source.write()
    rig.halts("is no checkpoint")


def test_it_is_ready_again_as_soon_as_a_long_backlog_moves(make_rig, kafka, s3):
    rig = make_rig(kafka, s3=s3)
    rig.settings["kafka.client"] = {}
    rig.catch_up()
    rig.storage.inject(Status(), times=None, match="/nodes/")
    rig.source.write(LARGE)
    rig.wait(lambda: rig.connector.get("/readyz") == (503, "the source is unreachable\n"), "it was unready")
    commits, was_ready = rig.proxy.seen[END_TRANSACTION], []

    def hold(request):
        was_ready.append(wait_until(lambda: is_ready(rig.connector), "it was ready"))
        request.forward()

    assert rig.strike(
        lambda request: request.api == PRODUCE and rig.proxy.seen[END_TRANSACTION] > commits,
        hold,
        cause=rig.storage.heal,
    )
    assert was_ready
    rig.judge()


def test_retries_back_off_up_to_ten_seconds_and_once_gives_up_after_a_minute(tmp_path, monkeypatch):
    clock, attempts = [1000.0], []
    monkeypatch.setattr(Clock, "monotonic", lambda _: clock[0])

    def refuse(_):
        attempts.append(clock[0] - 1000)
        raise KafkaUnreachable("Down.")

    graph = GraphWriter(tmp_path / "g.omni", {"Person": {}})
    settings = load_settings(flags={"source.uri": str(graph.path)}, variables=False)
    once = service.Service(settings, Metrics("g"), Scope(once=True), topics=refuse)
    while not once.stop.is_set():
        once.poll()
        clock[0] += 0.25
    assert [b - a for a, b in pairwise(attempts)] == [0.25, 0.5, 1, 2, 4, 8, 10, 10, 10, 10, 10]
    assert isinstance(once.failure, KafkaUnreachable)
