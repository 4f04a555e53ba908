"""The alerting rules, under promtool, both as the plain file and as the chart narrows them."""

import re
import shutil
import subprocess
from pathlib import Path

import pytest
import yaml

from omnifeed.store.errors import Reason
from tests.deploy.chart import NAMESPACE, render
from tests.support.tools import ROOT, program

RULES = ROOT / "grafana" / "alerts.yaml"
CASES = Path(__file__).with_name("alert_cases.yaml")
ALERTS = [rule for group in yaml.safe_load(RULES.read_text())["groups"] for rule in group["rules"]]


def promtool_test(folder: Path) -> None:
    command = [program("promtool"), "test", "rules", CASES.name]
    result = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


def chart_rules(folder: Path, values: dict | None = None) -> None:
    release = render("sidecar-files", values)
    (folder / RULES.name).write_text(yaml.safe_dump(release.one("PrometheusRule")["spec"]))


@pytest.mark.parametrize("origin", ["file", "chart"])
def test_alerts_fire_and_keep_quiet_as_the_cases_say(origin, tmp_path):
    shutil.copy(CASES, tmp_path)
    if origin == "file":
        shutil.copy(RULES, tmp_path)
    else:
        chart_rules(tmp_path)
    promtool_test(tmp_path)


def test_every_alert_has_a_firing_and_a_quiet_case():
    checks = [
        check for case in yaml.safe_load(CASES.read_text())["tests"] for check in case["alert_rule_test"]
    ]
    covered = {(check["alertname"], bool(check["exp_alerts"])) for check in checks}
    assert covered == {(rule["alert"], fires) for rule in ALERTS for fires in (True, False)}


def test_a_release_alerts_on_its_own_connectors_only_even_one_that_never_started(tmp_path):
    chart_rules(tmp_path, {"prometheusRule": {"runbookUrl": "https://wiki.example.com/feed"}})
    others = [f'namespace="{NAMESPACE}", connector="crm2"', 'namespace="staging", connector="crm"']
    down = {
        "exp_labels": {"namespace": NAMESPACE, "connector": "crm", "severity": "critical"},
        "exp_annotations": {
            "summary": "No instance of crm is running, or none can be scraped.",
            "runbook_url": "https://wiki.example.com/feed#down",
        },
    }
    case = {
        "interval": "1m",
        "input_series": [
            {"series": f"{metric}{{{labels}}}", "values": "1x10"}
            for labels in others
            for metric in ("omnifeed_halted", "omnifeed_build_info")
        ],
        "alert_rule_test": [
            {"eval_time": "10m", "alertname": "OmnifeedHalted", "exp_alerts": []},
            {"eval_time": "10m", "alertname": "OmnifeedDown", "exp_alerts": [down]},
        ],
    }
    (tmp_path / CASES.name).write_text(yaml.safe_dump({"rule_files": [RULES.name], "tests": [case]}))
    promtool_test(tmp_path)


def test_every_alert_and_every_halt_reason_links_to_a_runbook_section():
    runbook = (ROOT / "docs" / "runbook.md").read_text()
    headings = re.findall(r"^#+ (.*)", runbook, re.MULTILINE)
    sections = {"docs/runbook.md#" + each.lower().replace(" ", "-").replace("`", "") for each in headings}
    links = {
        rule["annotations"]["runbook_url"].replace("{{ $labels.reason }}", reason)
        for rule in ALERTS
        for reason in Reason
    }
    assert links - sections == set()
