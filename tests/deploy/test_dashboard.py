"""The dashboard's queries, on a real Prometheus that scrapes real connectors. Grafana itself is not run."""

import json
import math
import re
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

import httpx
import lance
import pyarrow as pa
import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families

from omnifeed.feed.diff.plan import Why
from tests.deploy.dockerfile import ENTRYPOINT
from tests.support.graphs import Player, Recording
from tests.support.kafka import Cluster
from tests.support.processes import Server, free_port, wait_until
from tests.support.standin import StandIn
from tests.support.standin_graphs import recorded
from tests.support.tools import ROOT, program
from tests.support.writer import GraphWriter

GRAFANA = ROOT / "grafana"
TEXT = (GRAFANA / "dashboards" / "omnifeed.json").read_text()
PANELS = {panel["title"]: panel for panel in json.loads(TEXT)["panels"] if panel["type"] != "row"}
MANUAL = (ROOT / "docs" / "monitoring.md").read_text()


def test_the_dashboard_file_is_what_its_source_writes():
    command = [sys.executable, "-B", "-c", "import dashboard; print(dashboard.render(), end='')"]
    written = subprocess.run(command, cwd=GRAFANA / "source", capture_output=True, text=True, check=True)
    assert written.stdout == TEXT, "run `python grafana/source/dashboard.py`"


def test_every_panel_is_described_follows_the_variables_and_has_a_place_of_its_own():
    assert [each["name"] for each in json.loads(TEXT)["templating"]["list"]] == [
        "datasource",
        "connector",
        "source",
    ]
    for panel in PANELS.values():
        defaults = panel["fieldConfig"]["defaults"]
        assert panel["description"] and defaults["unit"] and defaults["thresholds"]["steps"]
        for target in panel["targets"]:
            assert target["datasource"]["uid"] == panel["datasource"]["uid"] == "${datasource}"
            assert not re.search(r'omnifeed_\w+\b(?!\{connector=~"\$connector")', target["expr"])
    boxes = [panel["gridPos"] for panel in json.loads(TEXT)["panels"]]
    cells = [(b["x"] + x, b["y"] + y) for b in boxes for x in range(b["w"]) for y in range(b["h"])]
    assert len(set(cells)) == len(cells) == 24 * (max(y for _, y in cells) + 1)


def test_the_manual_explains_every_interval_reason():
    assert [why for why in Why if f"| `{why}` |" not in MANUAL] == []


class Prometheus:
    def __init__(self, client: httpx.Client):
        self._client, self._since = client, time.time()

    def now(self, query: str) -> float | None:
        found = self._ask("query", query=query)
        return float(found[0]["value"][1]) if found else None

    def history(self, query: str, connector: str = ".+", source: str = ".+") -> list[float]:
        """Every value of a panel's query since the start, with Grafana's variables filled in."""
        query = (
            query.replace("$connector", connector).replace("$__rate_interval", "5s").replace("$__range", "1h")
        )
        query = query.replace("$source", source)
        found = self._ask("query_range", query=query, start=self._since, end=time.time() + 0.25, step=0.25)
        points = [point for series in found for point in series["values"]]
        points.sort(
            key=lambda point: point[0]
        )  # A label that changes, as `reason` does, starts another series.
        return [float(value) for _, value in points]

    def _ask(self, route: str, **parameters) -> list[dict]:
        reply = self._client.post(f"/api/v1/{route}", data=parameters)
        assert reply.is_success, (parameters, reply.text)
        return reply.json()["data"]["result"]


@contextmanager
def prometheus(folder: Path, ports: list[int]):
    targets = [{"targets": [f"127.0.0.1:{port}" for port in ports]}]
    job = {"job_name": "omnifeed", "scrape_interval": "250ms", "static_configs": targets}
    config = {"rule_files": [str(GRAFANA / "alerts.yaml")], "scrape_configs": [job]}
    (folder / "prometheus.yaml").write_text(yaml.safe_dump(config))
    address = f"127.0.0.1:{free_port()}"
    options = ["--config.file=prometheus.yaml", "--storage.tsdb.path=tsdb", f"--web.listen-address={address}"]
    with (
        Server([program("prometheus"), *options], folder / "prometheus.log") as server,
        httpx.Client(base_url=f"http://{address}", trust_env=False, timeout=30) as client,
    ):
        server.wait_until(lambda: "ready to receive web requests" in server.output(), "it served")
        yield Prometheus(client)


def connector(
    folder: Path, brokers: str, port: int, name: str, source, key=None, branches=(), **settings
) -> Server:
    followed = {"uri": str(source), "branches": list(branches)} | ({"key": key} if key else {})
    settings |= {"name": name, "source": followed, "on_halt": "hold", "poll_interval": "100ms"}
    settings |= {"kafka": {"brokers": brokers, "partitions": 1}, "metrics": {"listen": f"127.0.0.1:{port}"}}
    (folder / f"{name}.yaml").write_text(yaml.safe_dump(settings))
    command = [Path(sys.executable).with_name(*ENTRYPOINT), "run", "-c", f"{name}.yaml"]
    return Server(command, folder / f"{name}.log")


@pytest.mark.systems
def test_every_panel_shows_what_real_connectors_do_and_lag_grows_while_kafka_is_down(tmp_path):
    """One test, since the servers take most of its time."""
    basics, blobs = Recording("basics", tmp_path), Recording("blobs", tmp_path)
    served = recorded(basics)
    crm, docs = Player(basics.graph), Player(blobs.graph)
    crm.play(until=4)
    ports = {
        name: free_port()
        for name in ("crm", "docs", "served", "lost", "letters", "halfway", "large", "forks", "many")
    }
    with ExitStack() as stack:
        metrics = stack.enter_context(prometheus(tmp_path, list(ports.values())))
        kafka, server = stack.enter_context(Cluster()), stack.enter_context(StandIn(served))
        server.visible = 2  # The empty graph, then its first load.

        def start(name: str, source, **settings) -> None:
            stack.enter_context(connector(tmp_path, kafka.brokers, ports[name], name, source, **settings))

        def until(query: str) -> float:
            return wait_until(lambda: metrics.now(query), query)

        start("crm", basics.graph, views={"employment": {"path": ["WorksAt"]}})
        start("docs", blobs.graph, on_oversized="omit", start="beginning")
        start("served", server.url)
        start("lost", tmp_path / "nothing.omni")
        until('count(omnifeed_transactions_total{outcome="committed"} > 0) == 3')
        until('omnifeed_view_events_total{op="snapshot"}')
        until('sum(omnifeed_events_total{connector="served", op="snapshot"})')
        docs.play()
        server.visible = None
        crm.play(until=8)
        until('omnifeed_commits_total{connector="crm"} >= 4')
        caught_up = 'omnifeed_lag_commits{connector="crm"} + omnifeed_lag_seconds{connector="crm"} == bool 0'
        until(caught_up)

        kafka.pause()
        crm.play(until=10)
        until('omnifeed_lag_commits{connector="crm"} == 2')
        age = until('omnifeed_lag_seconds{connector="crm"}')
        crm.play(until=12)
        until('omnifeed_lag_commits{connector="crm"} == 4')
        until(f'omnifeed_lag_seconds{{connector="crm"}} > {age + 0.5}')
        kafka.resume()
        until(caught_up)

        start("letters", blobs.graph, on_bad_row="dead_letter", start="beginning")
        until('sum(omnifeed_dead_letters_total{connector="letters", reason="oversized"})')

        # An oversized row holds this snapshot with two rows left.
        halfway = GraphWriter(tmp_path / "halfway.omni", {"Note": {"text": pa.string()}})
        texts = ["a", "b" * 2_000_000, "c"]
        halfway.commit(append={"Note": [{"id": text[0], "text": text} for text in texts]})
        start("halfway", halfway.path, snapshot={"order": "storage"})
        until('omnifeed_snapshot_rows_left{connector="halfway", type="Note"} == 2')
        until('omnifeed_snapshot_seconds_left{connector="halfway"} > 1')

        # A resnapshot compares the keys, which for this many lasts several scrapes.
        table = lance.write_dataset(pa.table({"id": pa.arange(0, 300_000)}), tmp_path / "large.lance")
        start("large", table.uri, key=["id"])
        until('omnifeed_events_total{connector="large", op="snapshot"} == 300000')
        omnifeed = Path(sys.executable).with_name(*ENTRYPOINT)
        subprocess.run([omnifeed, "resnapshot", "large", "-c", "large.yaml"], cwd=tmp_path, check=True)
        until('max(max_over_time(omnifeed_comparison_done{connector="large"}[1h]))')

        forks = lance.write_dataset(pa.table({"id": [1]}), tmp_path / "forks.lance")
        start("forks", forks.uri, key=["id"], branches=["*"])
        until('omnifeed_events_total{connector="forks", op="snapshot"}')
        forks.create_branch("dev")
        until('omnifeed_branches{connector="forks"}')
        until('sum(rate(omnifeed_branch_events_total{connector="forks"}[5s]))')

        for tenant in ("acme", "bolt"):
            lance.write_dataset(pa.table({"id": [1]}), tmp_path / f"many/{tenant}.lance")
        start("many", tmp_path / "many/*", key=["id"])
        until('sum(omnifeed_source_events_total{connector="many"}) == 2')
        subprocess.run([omnifeed, "pause", "acme", "-c", "many.yaml"], cwd=tmp_path, check=True)
        for tenant in ("acme", "bolt"):
            lance.write_dataset(pa.table({"id": [2]}), tmp_path / f"many/{tenant}.lance", mode="append")
        until('omnifeed_source_lag_commits{source="acme"}')
        until('rate(omnifeed_source_events_total{source="bolt"}[5s])')
        trouble = PANELS["Sources"]["targets"][0]["expr"]
        wait_until(
            lambda: (
                [metrics.history(trouble, "many", tenant)[-1:] for tenant in ("acme", "bolt")] == [[2], [0]]
            ),
            "only the paused source is shown as such",
        )

        crm.play()
        events = 'sum(omnifeed_events_total{connector="%s", op!="snapshot", type!="employment"}) == %d'
        until(events % ("crm", sum(len(step["changes"]) for step in basics.steps()[3:])))
        until(events % ("served", sum(len(step["changes"]) for step in basics.steps()[1:])))
        until(events % ("docs", len(blobs.changes())))
        until(caught_up)

        def shown(title: str, connector: str) -> list[float]:
            return metrics.history(PANELS[title]["targets"][0]["expr"], connector)

        def until_shown(title: str, connector: str, value: float) -> None:
            """A scrape that times out on a busy machine makes a connector's series stale for a moment."""
            wait_until(lambda: shown(title, connector)[-1:] == [value], f"{title} is {value} for {connector}")

        blank = [
            (title, target["legendFormat"])
            for title, panel in PANELS.items()
            for target in panel["targets"]
            if not any(0 < value < math.inf for value in metrics.history(target["expr"]))
        ]
        assert blank == []
        until_shown("State", "crm", 0)
        until_shown("State", "lost", 1)
        until_shown("Read figures", "crm", 0)
        until_shown("Read figures", "served", 1)
        assert shown("Data reads per change", "served") == []
        until_shown("Errors", "served", 0)
        until_shown("Values omitted", "crm", 0)
        until_shown("Values omitted", "docs", until("sum(omnifeed_values_omitted_total)"))
        until_shown("Snapshot progress", "crm", 1)

        scraped = [
            httpx.get(f"http://127.0.0.1:{port}/metrics", trust_env=False).text for port in ports.values()
        ]

    for text in scraped:
        check = subprocess.run(
            [program("promtool"), "check", "metrics"], input=text, capture_output=True, text=True
        )
        assert check.returncode == 0, check.stderr
    exported = {
        family.name + "_total" * (family.type == "counter")
        for text in scraped
        for family in text_string_to_metric_families(text)
        if family.name.startswith("omnifeed_")
    }
    assert exported == set(re.findall(r"^\| `(omnifeed_\w+)`", MANUAL, re.MULTILINE))
    assert set(re.findall(r"omnifeed_\w+", (GRAFANA / "alerts.yaml").read_text())) <= exported
