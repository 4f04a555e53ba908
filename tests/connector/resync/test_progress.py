"""A long comparison shows how far it has got."""

from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import lance

from benchmarks.product import settings_of
from omnifeed.connector.resync.topic_side import TopicSide
from omnifeed.connector.runtime.service import Service
from omnifeed.connector.telemetry.metrics import Metrics
from tests.support.cli import Connector
from tests.support.processes import wait_until
from tests.support.tables import write


def test_status_metrics_and_bars_show_a_comparison_while_it_runs(tmp_path, kafka, name, monkeypatch):
    path, chosen = tmp_path / "t.lance", {"source.key": ["id"], "on_gap": "diff", "kafka.partitions": 1}
    write(path, {"id": range(30), "n": [0] * 30})
    connector, metrics = Connector(path, kafka.brokers, name, chosen), Metrics(name)
    service = Service(settings_of(path, chosen | {"name": name, "kafka.brokers": kafka.brokers}), metrics)
    shown, digests = {}, TopicSide.digests

    def status(*arguments):
        with ThreadPoolExecutor(1) as thread:
            asked = thread.submit(connector, "status", *arguments)
            wait_until(lambda: service.watch() or asked.done(), "status ended")
            return asked.result()

    def looking_at_the_end(self, stored):
        yield from digests(self, stored)
        shown.update(bars=metrics.work(), metrics=metrics.text().decode())
        shown.update(json=status("--json").lines[0]["comparisons"], text=status().stdout)

    monkeypatch.setattr(TopicSide, "digests", looking_at_the_end)
    try:
        service.poll()
        for id in (1, 2):
            lance.dataset(path).update({"n": "1"}, f"id = {id}")
        lance.dataset(path).cleanup_old_versions(timedelta(0), retain_versions=1, delete_unverified=True)
        service.poll()
    finally:
        service.close()
    assert (service.failure, metrics.events) == (None, 32)
    assert shown["json"] == [{"type": "t", "stage": "reading the topic", "done": 30, "expected": 30}]
    assert "reading the topic, 30 of about 30" in shown["text"]
    assert shown["bars"] == [("Compare t: reading the topic", 30, 30)]
    for metric in ("done", "expected"):
        assert (
            f'comparison_{metric}{{connector="{name}",stage="reading the topic",type="t"}} 30'
            in shown["metrics"]
        )
    assert b"omnifeed_comparison_done{" not in metrics.text()
