"""A server, a store, a registry and a broker each stop accepting a login, whose file then holds the next."""

import os
import time
from contextlib import closing

import pytest
from confluent_kafka.admin import ScramCredentialInfo, ScramMechanism, UserScramCredentialUpsertion
from minio import MinioAdmin
from minio.credentials import StaticProvider

from omnifeed.connector import subscribe
from omnifeed.connector.settings.load import load_settings
from omnifeed.connector.telemetry.metrics import Metrics
from omnifeed.connector.workers.pool import Workers
from omnifeed.store import Halt, open_source
from omnifeed.store.errors import NoSource, Reason
from omnifeed.store.login import LoginRenewed
from tests.ray import jobs
from tests.support.cli import OMNIFEED, Connector, flags
from tests.support.graphs import CHECKOUT
from tests.support.kafka import Cluster, admin
from tests.support.memory import InMemory
from tests.support.processes import Server
from tests.support.registry import StandInRegistry
from tests.support.s3 import REGION
from tests.support.standin import Reply, StandIn
from tests.support.standin_graphs import Script
from tests.support.tables import merge, write
from tests.support.topics import Published


class Secret:
    def __init__(self, path, value):
        self._path, self.reference = path, f"${{file:{path}}}"
        self.set(value)

    def set(self, value):
        """In one step, as Kubernetes does."""
        (new := self._path.with_suffix(".new")).write_text(f"{value}\n")
        new.replace(self._path)


@pytest.fixture
def token(tmp_path):
    return Secret(tmp_path / "token", "first-token")


@pytest.fixture
def server():
    script = Script(Person={"age": "I32"})
    for name in ("ada", "bo", "cy"):
        script.write(Person={name: {"age": 1}})
    with StandIn(script.steps) as server:
        server.visible, server.tokens = len(script.steps) - 2, {"first-token": {"read", "export"}}
        yield server


def rotate(server, token, value):
    token.set(value)
    server.tokens = {value: {"read", "export"}}
    server.visible += 1


def ids(batch):
    return batch.upserts["id"].to_pylist()


def test_a_subscriber_goes_on_with_the_next_token_and_halts_without_one(server, token):
    with subscribe(server.url, settings={"source": {"token": token.reference}}) as batches:
        assert ids(next(batches)) == ["ada"]
        rotate(server, token, "second-token")
        assert ids(next(batches)) == ["bo"]
        server.tokens = {}
        with pytest.raises(Halt, match="401") as halt:
            next(batches)
    assert halt.value.reason is Reason.DENIED


@pytest.mark.slow
def test_changes_follows_through_two_tokens_and_logs_none(server, token, tmp_path):
    command = [OMNIFEED, "changes", "--follow", "-v", server.url, *flags({"source.token": token.reference})]
    with Server(command, tmp_path / "log") as process:
        for name, value in (("ada", "second-token"), ("bo", "third-token"), ("cy", None)):
            process.wait_until(lambda name=name: f'"{name}"' in process.output(), f"it printed {name}")
            if value:
                rotate(server, token, value)
        assert "-token" not in process.output()


def test_the_404_of_a_token_without_permissions_is_no_deleted_branch_and_renews_it(server, token):
    def as_in_0_17_0(route, reply):
        if reply.status == 403:
            return Reply(404, {"code": "not_found", "error": "graph 'crm' not found"})

    server.tamper = as_in_0_17_0
    source = load_settings({"source": {"uri": server.url, "token": token.reference}}).open_source()
    server.tokens = {"first-token": set(), "second-token": {"read"}}
    for read in (source.head, lambda: open_source(server.url, token="first-token")):
        with pytest.raises(NoSource, match="lacks the `read` permission"):
            read()
    token.set("second-token")
    assert source.head() == open_source(server.url, token="second-token").head()


class Lake:
    """A table on MinIO, read by one user after another. Each is removed when the next comes."""

    def __init__(self, s3, name, folder):
        self._s3, self._name, self._users = s3, name, []
        credentials = StaticProvider(s3.writer.key, s3.writer.secret)
        address = s3.writer.endpoint.removeprefix("http://")
        self._admin = MinioAdmin(endpoint=address, credentials=credentials, region=REGION, secure=False)
        self._key, self._secret = Secret(folder / "key", ""), Secret(folder / "secret", "")
        files = {"aws_access_key_id": self._key.reference, "aws_secret_access_key": self._secret.reference}
        self.source = {"key": ["id"], "storage_options": s3.reader.storage_options | files}
        self.path = folder / "t.lance"
        self.rotate()

    def upload(self):
        return self._s3.upload(self.path, f"{self._name}/t.lance")

    def rotate(self):
        user = f"{self._name}-{len(self._users)}"
        self._admin.user_add(user, f"secret-of-{user}")
        self._admin.policy_set("get-and-list", user=user)
        self._key.set(user)
        self._secret.set(f"secret-of-{user}")
        if self._users:
            self.revoke()
        self._users.append(user)

    def revoke(self):
        self._admin.user_remove(self._users[-1])


@pytest.fixture
def lake(s3, name, tmp_path):
    return Lake(s3, name, tmp_path)


def test_a_subscriber_goes_on_with_a_stores_next_key_and_halts_without_one(lake):
    write(lake.path, {"id": range(5000), "text": [f"{n:0500}" for n in range(5000)]})
    settings = {"source": lake.source, "start": "now", "poll_interval": "20ms"}
    with subscribe(lake.upload(), settings=settings) as batches:
        for id in (1, 2, 3):  # Each before image comes from the fragment that the one before left open.
            merge(lake.path, {"id": [id], "text": ["new"]})
            lake.upload()
            assert ids(next(batches)) == [id]
            lake.rotate()
        lake.revoke()
        with pytest.raises(Halt, match="storage refused"):
            next(batches)


def test_a_key_that_rotates_between_a_poll_and_its_scan_loses_no_row(lake):
    write(lake.path, {"id": [0]})
    with subscribe(lake.upload(), settings={"source": lake.source}, follow=False) as batches:
        assert ids(next(batches)) == [0]
        position = batches.position
    for id in range(1, 40):
        write(lake.path, {"id": [id]})
    with subscribe(
        lake.upload(), settings={"source": lake.source}, position=position, follow=False
    ) as batches:
        seen = ids(next(batches))
        lake.rotate()
        assert seen + [id for batch in batches for id in ids(batch)] == list(range(1, 40))


@pytest.mark.slow
def test_a_worker_process_is_given_the_next_key(lake, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(CHECKOUT), prepend=os.pathsep)
    write(lake.path, {"id": [1]})
    settings = load_settings({"source": lake.source | {"uri": lake.upload()}, "workers": 2})
    with closing(Workers(settings, Metrics("t"))) as workers:
        lake.rotate()
        with pytest.raises(LoginRenewed):
            workers.submit(jobs.source_name).result()
        assert workers.submit(jobs.source_name).result() == "t"
        lake.revoke()
        with pytest.raises(Halt, match="storage refused"):
            workers.submit(jobs.source_name).result()


def test_the_registry_is_asked_again_with_the_next_password(tmp_path):
    write(path := tmp_path / "t.lance", {"id": [1]})
    password = Secret(tmp_path / "password", "first-word")
    with StandInRegistry(login="feed:first-word") as registry:
        options = {"url": registry.url, "basic.auth.user.info": f"feed:{password.reference}"}
        connector = InMemory(
            path, {"source.key": ["id"], "format": "debezium-avro", "schema_registry": options}
        )
        steps = connector.steps()
        next(steps)
        assert not registry.versions("crm.table.t-value")
        registry.login = "feed:second-word"
        password.set("second-word")
        list(steps)
    assert len(connector.topics["crm.table.t"]) == 1


@pytest.mark.systems
@pytest.mark.timeout(300)
def test_run_goes_on_with_kafkas_next_password_and_halts_without_one(tmp_path, name):
    properties = {
        "listener.name.secure.sasl.enabled.mechanisms": "SCRAM-SHA-512",
        "listener.name.secure.scram-sha-512.sasl.jaas.config": (
            "org.apache.kafka.common.security.scram.ScramLoginModule required;"
        ),
        "connections.max.reauth.ms": 3000,  # Otherwise an open connection would outlive its password.
    }
    write(path := tmp_path / "t.lance", {"id": [0]})
    password = Secret(tmp_path / "password", "first-word")
    client = {
        "security.protocol": "SASL_PLAINTEXT",
        "sasl.mechanism": "SCRAM-SHA-512",
        "sasl.username": "feed",
        "sasl.password": password.reference,
    }
    secure = {"listeners": {"SECURE": "SASL_PLAINTEXT"}, "scram_users": {"feed": "first-word"}}
    with Cluster(properties=properties, **secure) as cluster:

        def accept_only(word):
            scram = ScramCredentialInfo(ScramMechanism.SCRAM_SHA_512, 4096)
            owner = admin(cluster.brokers)
            change = UserScramCredentialUpsertion("feed", scram, word.encode())
            owner.alter_user_scram_credentials([change])["feed"].result()

        def published():
            return [
                event["after"]["id"] for event in Published(Connector(None, cluster.brokers, name)).events()
            ]

        settings = {"source.key": ["id"], "kafka.client": client}
        with Connector(path, cluster.bootstrap("SECURE"), name, settings).start(tmp_path) as running:
            running.wait_ready()
            running.wait_until(lambda: published() == [0], "the snapshot was published")
            password.set("second-word")
            accept_only("second-word")
            running.wait_until(lambda: "Trying the new one" in running.output(), "it read the file again")
            write(path, {"id": [1]})
            running.wait_until(lambda: published() == [0, 1], "the next commit was published")
            accept_only("third-word")
            for id in range(2, 300):
                if running.process.poll() is not None:
                    break
                write(path, {"id": [id]})
                time.sleep(0.5)
            assert running.process.poll() == 3
            assert "refused the login" in running.output() and "-word" not in running.output()
