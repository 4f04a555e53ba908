"""The chart on a real API server, under the Pod Security standard `restricted`."""

import re

import pytest

from tests.deploy.chart import CHART, EXAMPLES, Refused, containers, example_file
from tests.deploy.cluster import running
from tests.deploy.names import CONNECTORS, RELEASES, named

pytestmark = pytest.mark.systems


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with running(tmp_path_factory.mktemp("kubernetes")) as cluster:
        yield cluster


@pytest.fixture
def namespace(cluster):
    return cluster.namespace()


def apply(namespace, verb, name, example, values=None):
    """Installs or upgrades, has every pod admitted, and returns Helm's notes."""
    notes = namespace.helm(verb, name, CHART, "-f", example_file(example), "-f", "-", values=values)
    pods = namespace.stored().pods
    assert pods
    for pod in pods:
        namespace.admit(pod)
    return notes


def contents(release):
    return {
        (each["kind"], each["metadata"]["name"]): each.get("spec") or each.get("data")
        for each in release.objects
    }


@pytest.mark.parametrize("example", EXAMPLES)
def test_an_example_installs_upgrades_rolls_back_and_uninstalls(namespace, example):
    apply(namespace, "install", "feed", example)
    installed = namespace.stored()

    name = "tenants" if example == "tenants" else "crm"
    changes = named(["added"])
    changes["connectors"][name] = {"settings": {"poll_interval": "5s"}}
    apply(namespace, "upgrade", "feed", example, changes | {"image": {"tag": "next"}})
    upgraded = namespace.stored()
    assert upgraded.settings(name) == installed.settings(name) | {
        "poll_interval": "5s",
        "metrics": upgraded.settings(name)["metrics"],  # Sidecars count their ports up in name order.
    }
    assert upgraded.settings("added")
    images = {each["image"] for pod in upgraded.pods for each in containers(pod) if "args" in each}
    assert images == {"registry.example.com/omnifeed:next"}

    namespace.helm("rollback", "feed", "1")
    assert contents(namespace.stored()) == contents(installed)

    namespace.helm("uninstall", "feed")
    assert namespace.stored().objects == []


def test_the_namespace_refuses_a_pod_that_is_not_restricted(namespace):
    with pytest.raises(Refused, match=r"violates PodSecurity.*restricted.*allowPrivilegeEscalation"):
        apply(
            namespace, "install", "feed", "minimal", {"securityContext": {"allowPrivilegeEscalation": True}}
        )


@pytest.mark.parametrize("example", ["production", "sidecar-files"])
@pytest.mark.parametrize(("release", "override"), RELEASES)
def test_long_and_odd_names_install_and_the_notes_name_their_services(namespace, example, release, override):
    # Every name under the first release, and under the others a few, since each costs several requests.
    names = CONNECTORS if (release, override) == RELEASES[0] else CONNECTORS[:3]
    notes = apply(namespace, "install", release, example, named(names) | {"fullnameOverride": override})
    stored = namespace.stored()
    assert all(stored.settings(name) for name in names)
    mentioned = re.findall(r"(?:service/|answers at http://)([^\s.]+)", notes)
    assert set(mentioned) == {each["metadata"]["name"] for each in stored.all("Service")}
