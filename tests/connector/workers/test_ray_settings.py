"""What `ray.address` means, and which credentials go to a worker. The tests on a cluster are in `tests/ray`."""

import os
import pickle
from contextlib import closing
from pathlib import Path

import pytest

from omnifeed.connector.secrets import scrub
from omnifeed.connector.settings.load import load_settings
from omnifeed.connector.workers import ray_cluster
from omnifeed.connector.workers.credentials import Credentials
from omnifeed.connector.workers.worker import WorkersUnreachable
from omnifeed.store import UsageError
from tests.support.graphs import CHECKOUT


def loaded(*assignments):
    return load_settings(None, assignments, variables=False)


@pytest.mark.parametrize(
    ("written", "address"),
    [
        ("ray://head:10001", "ray://head:10001"),
        (" RAY://head:10002/ ", "ray://head:10002"),
        ("ray://head", "ray://head:10001"),
        ("ray://[::1]", "ray://[::1]:10001"),
        ("10.0.0.1:6379", "10.0.0.1:6379"),
        ("[::1]:6379", "[::1]:6379"),
        ('""', None),
    ],
)
def test_an_address_is_tidied(written, address):
    assert loaded(f"ray.address={written}").ray.address == address


@pytest.mark.parametrize(
    "written", ["local", "auto", "head", ":6379", "head:0", "http://head:8265", "ray://a@b:1"]
)
def test_only_a_clusters_address_is_taken(written):
    with pytest.raises(UsageError, match="address is wrong: write ray://host:10001"):
        loaded(f"ray.address={written}")


@pytest.mark.parametrize(
    ("more", "workers"),
    [((), 8), (("snapshot.shards=100",), 100), (("snapshot.shards=100", "workers=1"), 1)],
)
def test_every_shard_runs_at_once_unless_workers_is_set(more, workers):
    assert pickle.loads(pickle.dumps(loaded("ray.address=head:6379", *more))).workers == workers


def on_a_node(monkeypatch, connector, node):
    """The node's environment, once it has the connector's credentials."""
    monkeypatch.setattr(os, "environ", connector)
    credentials = pickle.loads(pickle.dumps(Credentials.of_this_process()))
    monkeypatch.setattr(os, "environ", dict(node))
    credentials.install()
    return os.environ


NODE = {"AWS_ACCESS_KEY_ID": "n", "AWS_SESSION_TOKEN": "n", "AWS_REGION": "n", "AZURE_STORAGE_TOKEN": "n"}


def test_the_connectors_keys_replace_the_nodes_for_that_cloud_only(monkeypatch):
    keys = {"AWS_ACCESS_KEY_ID": "c", "AWS_SECRET_ACCESS_KEY": "c"}
    assert on_a_node(monkeypatch, keys, NODE) == keys | {"AWS_REGION": "n", "AZURE_STORAGE_TOKEN": "n"}


def test_without_keys_a_node_keeps_its_own_and_gets_nothing_that_only_the_connector_can_use(monkeypatch):
    own = {"AWS_PROFILE": "c", "AWS_CONTAINER_CREDENTIALS_RELATIVE_URI": "/c", "HASH_KEY": "c", "HOME": "/c"}
    assert on_a_node(monkeypatch, own | {"AWS_REGION": "c"}, NODE) == NODE | {"AWS_REGION": "c"}


@pytest.mark.skipif(not hasattr(os, "memfd_create"), reason="A node must run Linux.")
def test_a_token_file_is_sent_again_under_the_same_path(monkeypatch, tmp_path):
    paths, name = set(), "AWS_WEB_IDENTITY_TOKEN_FILE"
    for token in ("the first token", "renewed"):
        (tmp_path / "token").write_text(token)
        paths.add(path := on_a_node(monkeypatch, {name: str(tmp_path / "token")}, {})[name])
        (tmp_path / "token").unlink()
        assert Path(path).read_text() == token
    assert len(paths) == 1


def test_rays_token_reaches_its_driver_and_no_message(monkeypatch):
    """The driver is a stand-in that is refused, and repeats its token."""
    token, start = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": "token-of-the-cluster"}, ray_cluster.Child
    for name, value in token.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(ray_cluster, "require_usable", lambda _: None)
    monkeypatch.setenv("PYTHONPATH", str(CHECKOUT), prepend=os.pathsep)
    monkeypatch.setattr(
        ray_cluster, "Child", lambda _, *rest, **more: start("tests.ray.refused", *rest, **more)
    )
    cluster = ray_cluster.RayCluster(loaded("ray.address=127.0.0.1:6379"))
    with closing(cluster), pytest.raises(WorkersUnreachable, match="RAY_AUTH_TOKEN_PATH") as error:
        cluster.connect()
    assert "token token-of-the-cluster" in str(error.value)
    assert "token-of" not in scrub(str(error.value))
