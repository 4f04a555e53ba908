"""What the chart renders and refuses. test_pods.py runs what it renders."""

import functools
import json
import re
import shutil
import tomllib

import kubernetes_validate
import pytest
import yaml

from tests.deploy.chart import CHART, EXAMPLES, Refused, Release, containers, example_file, helm, render
from tests.support.tools import ROOT

rendered = functools.cache(render)
each_example = pytest.mark.parametrize("example", EXAMPLES)


def crm(**connector) -> dict:
    return {"connectors": {"crm": connector}}


def selects(selector: dict, metadata: dict) -> bool:
    return selector.items() <= metadata["labels"].items()


def assert_valid(release: Release) -> None:
    """Kubernetes' schemas, and the API server's rules on names and references, which they leave out."""
    for each in release.objects:
        if not each["apiVersion"].startswith("monitoring.coreos.com"):
            kubernetes_validate.validate(each, "1.29", strict=True)
    names = [(each["kind"], each["metadata"]["name"]) for each in release.objects]
    assert len(set(names)) == len(names)
    labels = [each["metadata"]["name"] for each in release.all("Service")]
    for deployment in release.all("Deployment"):
        pod, selector = deployment["spec"]["template"], deployment["spec"]["selector"]["matchLabels"]
        assert [each for each in release.pods if selects(selector, each["metadata"])] == [pod]
        volumes = [volume["name"] for volume in pod["spec"]["volumes"]]
        mounts = {mount["name"] for each in containers(pod) for mount in each.get("volumeMounts", [])}
        assert sorted(mounts) == sorted(volumes)
        for volume in pod["spec"]["volumes"]:
            assert "configMap" not in volume or ("ConfigMap", volume["configMap"]["name"]) in names
        ports = [port for each in containers(pod) for port in each.get("ports", [])]
        assert len({port["name"] for port in ports}) == len(ports)
        assert len({port["containerPort"] for port in ports}) == len(ports)
        labels += [*volumes, *(each["name"] for each in containers(pod)), *selector.values()]
    for label in labels:
        assert re.fullmatch(r"[a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?", label)


@each_example
def test_an_example_lints_and_is_valid_kubernetes(example):
    helm("lint", "--strict", CHART, "-f", example_file(example))
    assert_valid(rendered(example))


@pytest.mark.parametrize(
    ("example", "name"),
    [("minimal", "crm"), ("production", "crm"), ("sidecar-files", "crm"), ("tenants", "tenants")],
)
def test_an_example_that_reads_files_has_incremental_snapshots(example, name):
    assert rendered(example).settings(name)["snapshot"]["incremental"] is True


@each_example
def test_every_container_meets_the_restricted_pod_security_standard(example):
    for pod in rendered(example).pods:
        assert pod["spec"]["securityContext"]["runAsUser"] > 0
        for container in containers(pod):
            assert container["securityContext"] == {
                "runAsNonRoot": True,
                "allowPrivilegeEscalation": False,
                "readOnlyRootFilesystem": True,
                "capabilities": {"drop": ["ALL"]},
                "seccompProfile": {"type": "RuntimeDefault"},
            }


@pytest.mark.parametrize("example", ["production", "sidecar-server"])
@pytest.mark.parametrize("monitor", ["serviceMonitor", "podMonitor"])
def test_a_monitor_scrapes_each_connector_once_even_when_it_is_unready(example, monitor):
    release = render(example, {"serviceMonitor": {"enabled": False}} | {monitor: {"enabled": True}})
    spec = release.one(monitor[0].upper() + monitor[1:])["spec"]
    scraped = []
    for pod in release.pods:
        for container in containers(pod):
            (port,) = container["ports"]
            if monitor == "podMonitor" and selects(spec["selector"]["matchLabels"], pod["metadata"]):
                scraped += [container for each in spec["podMetricsEndpoints"] if each["port"] == port["name"]]
            for service in release.all("Service") if monitor == "serviceMonitor" else []:
                (exposed,) = service["spec"]["ports"]
                if (
                    selects(spec["selector"]["matchLabels"], service["metadata"])
                    and selects(service["spec"]["selector"], pod["metadata"])
                    and exposed["targetPort"] == port["containerPort"]
                    and service["spec"]["publishNotReadyAddresses"]
                ):
                    scraped += [container for each in spec["endpoints"] if each["port"] == exposed["name"]]
    assert len(scraped) == 2
    assert scraped == [each for pod in release.pods for each in containers(pod) if "args" in each]


def test_nothing_about_a_sidecar_can_hold_up_the_server():
    secrets = {"secretEnv": {"A": {"name": "a", "key": "a"}}, "envFromSecrets": ["b"], "secretFiles": ["c"]}
    release = render("sidecar-files", crm(**secrets))
    (pod,) = release.pods
    (sidecar,) = pod["spec"]["initContainers"]

    assert sidecar["restartPolicy"] == "Always"
    assert not [key for key in sidecar if key.endswith("Probe")]
    assert release.settings("crm")["on_halt"] == "hold"
    assert {"name": "cluster", "mountPath": "/srv/omnigraph", "readOnly": True} in sidecar["volumeMounts"]
    volumes = {volume["name"]: volume for volume in pod["spec"]["volumes"]}
    assert volumes["omnifeed-scratch"]["emptyDir"] == {}
    assert volumes["omnifeed-secret-c"]["secret"]["optional"]
    assert sidecar["env"][-1]["valueFrom"]["secretKeyRef"]["optional"]
    assert sidecar["envFrom"][0]["secretRef"]["optional"]
    assert release.one("Service", "feed-omnifeed")["spec"]["publishNotReadyAddresses"]


def test_the_server_needs_nothing_in_the_home_of_its_images_user():
    (server,) = rendered("sidecar-files").pods[0]["spec"]["containers"]
    mounts = [mount["mountPath"] for mount in server["volumeMounts"]]
    assert server["workingDir"] in mounts
    assert not [path for path in mounts if path.startswith("/var/lib/omnigraph/")]


@pytest.mark.parametrize(
    ("tag", "path"),
    [
        ("v0.10.0", "/healthz"),
        ("our-build", "/healthz"),
        ("2026.08.21", "/healthz"),
        ("v0.11.0", "/readyz"),
        ("0.17.1@sha256:abc", "/readyz"),
        ("v1.0.0", "/readyz"),
    ],
)
def test_the_servers_readiness_is_probed_where_its_release_reports_it(tag, path):
    (server,) = render("sidecar-files", {"server": {"image": {"tag": tag}}}).pods[0]["spec"]["containers"]
    paths = [server[f"{kind}Probe"]["httpGet"]["path"] for kind in ("readiness", "startup", "liveness")]
    assert paths == [path, "/healthz", "/healthz"]


FILES, SERVER = "/srv/omnigraph/graphs/crm.omni", "http://127.0.0.1:8080/graphs/crm"


@pytest.mark.parametrize(
    ("tag", "route", "uri"),
    [
        ("v0.9.0", "auto", FILES),
        ("0.10.2@sha256:abc", "auto", FILES),
        ("v0.11.0", "auto", SERVER),
        ("v0.100.0", "auto", SERVER),
        ("our-build", "auto", SERVER),
        ("v0.10.0", "server", SERVER),
        ("v0.17.1", "files", FILES),
    ],
)
def test_a_sidecar_reads_files_by_default_only_where_their_format_is_proven(tag, route, uri):
    release = render("sidecar-files", {"server": {"image": {"tag": tag}}} | crm(route=route))
    assert release.settings("crm")["source"] == {"uri": uri}
    mounts = release.pods[0]["spec"]["initContainers"][0]["volumeMounts"]
    assert any(mount["name"] == "cluster" for mount in mounts) == (uri == FILES)


def test_changing_settings_rolls_that_connector_alone():
    before, after = rendered("production"), render("production", crm(settings={"poll_interval": "5s"}))
    assert [old == new for old, new in zip(before.pods, after.pods, strict=True)] == [False, True]
    changed = render("sidecar-files", crm(settings={"poll_interval": "5s"}))
    assert changed.pods != rendered("sidecar-files").pods


def test_a_standby_is_a_second_replica_that_a_drain_leaves_alone():
    release = rendered("production")
    assert [each["spec"]["replicas"] for each in release.all("Deployment")] == [2, 1]
    budget = release.one("PodDisruptionBudget")["spec"]["selector"]["matchLabels"]
    assert [selects(budget, pod["metadata"]) for pod in release.pods] == [True, False]


@pytest.mark.parametrize(("example", "seconds"), [("minimal", 330), ("sidecar-files", 360)])
def test_the_grace_period_outlasts_a_blocked_commit(example, seconds):
    assert rendered(example).pods[0]["spec"]["terminationGracePeriodSeconds"] == seconds - 240
    slow = crm(settings={"kafka": {"client": {"transaction.timeout.ms": 300_000}}})
    assert render(example, slow).pods[0]["spec"]["terminationGracePeriodSeconds"] == seconds


def test_settings_reach_the_file_as_they_were_written():
    defaults = {"kafka": {"tombstones": True, "partitions": 3}, "select": {"types": ["A"]}}
    kafka = {"tombstones": False, "client": {"message.max.bytes": 10_485_760, "client.id": "{{ .Release }}"}}
    select = {"types": ["no", "1e3", "2024-02-29", "*.x", "a: b\n---\n#é"]}
    values = {"defaults": {"settings": defaults}} | crm(settings={"kafka": kafka, "select": select})
    settings = render("minimal", values).settings("crm")
    assert json.dumps(settings["kafka"], sort_keys=True) == json.dumps(
        {"brokers": "kafka:9092", "partitions": 3, **kafka}, sort_keys=True
    )
    assert settings["select"] == select


@pytest.mark.parametrize("example", ["minimal", "sidecar-files"])
def test_any_connector_names_give_distinct_legal_objects(example):
    names = ["CRM", "crm_", "_", "007", "dashboard", "x" * 80 + "a", "x" * 80 + "b"]
    settings = {"source": {"uri": "s3://lake/crm.omni"}, "kafka": {"brokers": "kafka:9092"}}
    values = {"connectors": {name: {"settings": settings} for name in names}, "dashboard": {"enabled": True}}
    release = render(example, values, name="r" * 30)
    assert_valid(release)
    assert all(release.settings(name) for name in names)


def client(key: str, value: str, **connector) -> dict:
    return crm(settings={"kafka": {"client": {key: value}}}, **connector)


@pytest.mark.parametrize(
    ("example", "values", "message"),
    [
        (None, {"image": {"repository": "r"}}, "Name at least one connector"),
        ("minimal", {"image": {"repository": ""}}, "image.repository is required"),
        ("minimal", {"connectors": {"a.b": {}}}, r"a\.b"),
        ("minimal", {"connectors": {"other": {}}}, "other.settings.source.uri is required"),
        ("minimal", {"replicas": 2}, "replicas"),
        ("minimal", crm(settings={"on_gaps": "stop"}), "on_gaps"),
        ("minimal", crm(settings={"on_halt": "exit"}), "on_halt must be hold"),
        ("minimal", crm(settings={"metrics": {"listen": ":1"}}), "the probes depend on it"),
        ("minimal", client("sasl.password", "hunter2"), "sasl.password is a credential"),
        ("minimal", client("sasl.password", "hunter2${file:/run/p}"), "sasl.password is a credential"),
        ("minimal", client("ssl.key.pem", "hunter2"), "ssl.key.pem is a credential"),
        ("minimal", client("sasl.password", "${P}", env={"P": "hunter2"}), "must come from secretEnv"),
        ("sidecar-files", client("sasl.password", "${P}"), "must come from secretEnv"),
        ("minimal", crm(settings={"source": {"token": "hunter2"}}), "token is a credential"),
        ("minimal", crm(settings={"select": {"hash_key": "hunter2"}}), "hash_key is a credential"),
        ("minimal", crm(settings={"source": {"uri": "https://u:hunter2@h/graphs/g"}}), "holds a credential"),
        ("minimal", crm(settings={"source": {"uri": "az://lake/g?sp=rl&sig=hunter2"}}), "holds a credential"),
        ("minimal", crm(settings={"source": {"storage_options": {"account_key": "hunter2"}}}), "credential"),
        ("minimal", crm(env={"AWS_SECRET_ACCESS_KEY": "hunter2"}), "AWS_SECRET_ACCESS_KEY is a credential"),
        ("sidecar-files", {"server": {"env": {"OMNIGRAPH_SERVER_BEARER_TOKEN": "hunter2"}}}, "credential"),
        ("sidecar-files", {"server": {"image": {"tag": "latest"}}}, "tag"),
        ("sidecar-files", {"server": {"image": {"tag": "v0.8.1"}}}, "has no change feed"),
        ("sidecar-files", {"server": {"existingClaim": ""}}, "existingClaim is required"),
        ("sidecar-files", crm(standby=True), "needs mode: standalone"),
        ("sidecar-server", crm(settings={"views": {"v": {"path": ["Knows"]}}}), "a server cannot serve"),
        ("production", {"podMonitor": {"enabled": True}}, "counted twice"),
    ],
)
def test_a_mistake_is_refused_before_anything_is_installed(example, values, message):
    with pytest.raises(Refused, match=message) as refusal:
        render(example, values)
    assert "hunter2" not in str(refusal.value)


@pytest.mark.parametrize(
    ("route", "uri"),
    [("files", "/srv/omnigraph/graphs/*.omni"), ("server", "http://127.0.0.1:8080/graphs/*")],
)
def test_a_sidecar_follows_all_of_a_clusters_graphs(route, uri):
    maps = render("tenants", {"connectors": {"tenants": {"route": route}}}).all("ConfigMap")
    (settings,) = [each["data"]["settings.yaml"] for each in maps if "settings.yaml" in each["data"]]
    assert yaml.safe_load(settings)["source"]["uri"] == uri


def test_sidecars_are_refused_where_kubernetes_would_wait_for_them_to_end():
    with pytest.raises(Refused, match=r"need Kubernetes 1\.29"):
        helm("template", CHART, "-f", example_file("sidecar-files"), "--kube-version", "1.28.0")


def test_another_chart_can_embed_the_sidecar_as_the_docs_show(tmp_path):
    section = (ROOT / "docs" / "deploying.md").read_text().split("## In a chart of your own")[1]
    chart, values, deployment = re.findall(r"```yaml\n(.*?)```", section, re.DOTALL)[:3]
    (tmp_path / "templates").mkdir()
    (tmp_path / "Chart.yaml").write_text(f"apiVersion: v2\nname: own\nversion: 1.0.0\n{chart}")
    (tmp_path / "values.yaml").write_text(values)
    (tmp_path / "templates" / "deployment.yaml").write_text(deployment)
    shutil.copytree(CHART, tmp_path / "charts" / "omnifeed")

    release = render(None, chart=tmp_path)
    assert_valid(release)
    (pod,) = release.pods
    assert pod["spec"]["initContainers"] == rendered("sidecar-files").pods[0]["spec"]["initContainers"]
    assert selects(release.one("PodMonitor")["spec"]["selector"]["matchLabels"], pod["metadata"])


def test_the_packaged_chart_ships_the_dashboard_of_the_grafana_folder(tmp_path):
    helm("package", CHART, "--destination", tmp_path)
    release = render("production", chart=next(tmp_path.glob("*.tgz")))
    shipped = release.one("ConfigMap", "feed-omnifeed.dashboard")["data"]["omnifeed.json"]
    assert shipped == (ROOT / "grafana" / "dashboards" / "omnifeed.json").read_text()


def test_the_notes_name_objects_that_exist(tmp_path):
    # Helm prints notes only when it installs, so here they are rendered into a ConfigMap.
    chart = shutil.copytree(CHART, tmp_path / "chart")
    (chart / "templates" / "notes.yaml").write_text(
        "{apiVersion: v1, kind: ConfigMap, metadata: {name: notes}, "
        'data: {text: {{ include "omnifeed/templates/NOTES.txt" . | toJson }} }}'
    )
    for example in EXAMPLES:
        release = render(example, chart=chart)
        notes = release.one("ConfigMap", "notes")["data"]["text"]
        targets = set(re.findall(r"service/(\S+) -c (\S+)", notes))
        assert len(targets) == sum("args" in each for pod in release.pods for each in containers(pod))
        for service, container in targets:
            selector = release.one("Service", service)["spec"]["selector"]
            (pod,) = (each for each in release.pods if selects(selector, each["metadata"]))
            assert container in [each["name"] for each in containers(pod)]


def test_the_default_image_tag_is_this_release():
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    assert yaml.safe_load((CHART / "Chart.yaml").read_text())["appVersion"] == version


def test_a_connector_can_log_in_to_msk_with_the_role_of_its_service_account():
    role = {"eks.amazonaws.com/role-arn": "arn:aws:iam::111122223333:role/omnifeed"}
    kafka = {"brokers": "b-1.example.com:9098", "aws_msk_iam": {"region": "us-east-1"}}
    settings = {"source": {"uri": "s3://lake/crm.omni"}, "kafka": kafka}
    values = {"image": {"repository": "omnifeed"}, "serviceAccount": {"annotations": role}}
    release = render(None, crm(settings=settings) | values)
    account, (pod,) = release.one("ServiceAccount")["metadata"], release.pods
    assert (account["annotations"], account["name"]) == (role, pod["spec"]["serviceAccountName"])
    assert kafka.items() <= release.settings("crm")["kafka"].items()


@pytest.mark.parametrize("example", ["minimal", "sidecar-files"])
def test_a_secret_that_the_settings_read_is_mounted_whole_so_that_it_rotates(example):
    login = "${file:/var/run/omnifeed/logins/user}:${file:/var/run/omnifeed/logins/password}"
    settings = {"schema_registry": {"url": "https://registry", "basic.auth.user.info": login}}
    release = render(example, crm(settings=settings))
    assert_valid(release)
    (pod,) = release.pods
    (volume,) = (each for each in pod["spec"]["volumes"] if "secret" in each)
    assert volume["secret"]["secretName"] == "logins"
    mounts = [
        mount for each in containers(pod) for mount in each["volumeMounts"] if mount["name"] == volume["name"]
    ]
    # Kubernetes would never update a mount that has a subPath.
    assert mounts == [{"name": volume["name"], "mountPath": "/var/run/omnifeed/logins", "readOnly": True}]
