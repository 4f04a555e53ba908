"""The settings for managed services, and the credentials behind MSK's tokens. No broker is involved."""

import base64
import sys
import threading
import time
from datetime import UTC, datetime, timedelta
from http.server import BaseHTTPRequestHandler, HTTPServer
from types import SimpleNamespace
from urllib.parse import parse_qs, urlparse

import pytest
from confluent_kafka import KafkaError, KafkaException

from omnifeed.connector.settings.load import load_settings
from omnifeed.connector.sinks.kafka.clients import Clients
from omnifeed.connector.sinks.kafka.errors import KafkaUnreachable
from omnifeed.connector.sinks.kafka.msk_iam import MskIam
from omnifeed.store.errors import Halt, UsageError

IAM = "kafka.aws_msk_iam.region=us-east-1"


def clients():
    return Clients(load_settings(assignments=["name=crm", "kafka.brokers=127.0.0.1:1", IAM]))


def signing_key(renew):
    token, expires = renew("")
    assert expires == pytest.approx(time.time() + 900, abs=60)
    query = parse_qs(urlparse(base64.urlsafe_b64decode(token + "==").decode()).query)
    return query["X-Amz-Credential"][0].partition("/")[0]


def test_the_region_can_be_given_in_every_way(monkeypatch):
    found = [
        load_settings({"kafka": {"awsMskIam": {"Region": " US-East-1 "}}}),
        load_settings(assignments=[IAM]),
        load_settings(assignments=["kafka.aws_msk_iam={region: us-east-1}"]),
    ]
    assert load_settings({"kafka": {"aws_msk_iam": None}}).kafka.aws_msk_iam is None
    monkeypatch.setenv("OMNIFEED_KAFKA_AWS_MSK_IAM_REGION", "us-east-1")
    assert {each.kafka.aws_msk_iam.region for each in [*found, load_settings()]} == {"us-east-1"}


@pytest.mark.parametrize(
    ("assignments", "message"),
    [
        (["kafka.aws_msk_iam={}"], "kafka.aws_msk_iam.region is wrong: write the cluster's AWS region"),
        (["kafka.aws_msk_iam.region=us-east-1a"], "such as us-east-1"),
        (["kafka.aws_msk_iam=true"], "should be a map"),
        (["kafka.aws_msk_iam.regoin=us-east-1"], "Did you mean kafka.aws_msk_iam.region"),
        ([IAM, "kafka.client.sasl.mechanism=AWS_MSK_IAM"], "remove sasl.mechanism from kafka.client"),
        ([IAM, "kafka.client.security.protocol=SSL"], "remove security.protocol from kafka.client"),
        (["kafka.topic_config.cleanup.policy=unset"], "cleanup.policy cannot be unset"),
    ],
)
def test_wrong_settings_are_refused(assignments, message):
    with pytest.raises(UsageError, match=message):
        load_settings(assignments=assignments)


def test_a_missing_extra_says_what_to_install(monkeypatch):
    monkeypatch.delitem(sys.modules, MskIam.__module__)
    monkeypatch.setitem(sys.modules, "aws_msk_iam_sasl_signer.MSKAuthTokenProvider", None)
    with pytest.raises(UsageError, match=r"pip install 'omnifeed\[msk\]'"):
        clients()


def test_missing_credentials_halt_before_a_client_is_made(monkeypatch):
    monkeypatch.setattr("botocore.session.Session.get_credentials", lambda _: None)
    with pytest.raises(Halt, match=r"Unable to locate credentials.*AWS_ACCESS_KEY_ID"):
        clients().admin()


def test_rotated_keys_sign_the_next_token(monkeypatch):
    renew = MskIam("us-east-1").client_settings()["oauth_cb"]
    assert signing_key(renew) == "AKIDFEED"
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "AKIDNEXT")
    assert signing_key(renew) == "AKIDNEXT"


def test_a_running_clients_refused_token_is_retried_since_it_may_only_have_expired():
    refused = KafkaException(
        KafkaError(KafkaError._AUTHENTICATION, "SASL authentication error: Access denied")
    )
    assert isinstance(clients().translate(refused, "commit a transaction"), KafkaUnreachable)


class Sts(BaseHTTPRequestHandler):
    """Answers AssumeRole with credentials that are soon due for a refresh, or with the server's `failure`."""

    def do_POST(self):
        asked = parse_qs(self.rfile.read(int(self.headers["Content-Length"])).decode())
        self.server.sessions += asked["RoleSessionName"]
        status, code = self.server.failure or (200, None)
        fields = {
            "AccessKeyId": f"ASIA{len(self.server.sessions)}",
            "SecretAccessKey": "secret",
            "SessionToken": "token",
            "Expiration": (datetime.now(UTC) + timedelta(minutes=1)).isoformat(),
        }
        credentials = "".join(f"<{name}>{value}</{name}>" for name, value in fields.items())
        answer = f"<AssumeRoleResult><Credentials>{credentials}</Credentials></AssumeRoleResult>"
        self.send_response(status)
        self.end_headers()
        self.wfile.write(
            f"<Reply>{f'<Error><Code>{code}</Code></Error>' if code else answer}</Reply>".encode()
        )

    def log_message(self, *_):
        pass


@pytest.fixture
def sts(monkeypatch, tmp_path):
    """The default profile assumes a role here, with the explicit keys of another profile."""
    (tmp_path / "aws-config").write_text(
        "[default]\nrole_arn = arn:aws:iam::111122223333:role/omnifeed\nsource_profile = keys\n"
        "[profile keys]\naws_access_key_id = AKIDFEED\naws_secret_access_key = secret\n"
    )
    with HTTPServer(("127.0.0.1", 0), Sts) as server:
        server.sessions, server.failure = [], None
        monkeypatch.delenv("AWS_ACCESS_KEY_ID")
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def test_a_roles_credentials_are_refreshed_under_one_session_name(sts, monkeypatch):
    renew = MskIam("us-east-1").client_settings()["oauth_cb"]
    # botocore names a session after the time.
    monkeypatch.setattr("botocore.credentials.time", SimpleNamespace(time=lambda: time.time() + 3600))
    assert signing_key(renew) == f"ASIA{len(sts.sessions)}" != "ASIA1"
    assert len(set(sts.sessions)) == 1


@pytest.mark.parametrize(
    ("status", "code", "kind"),
    [(403, "AccessDenied", Halt), (400, "Throttling", KafkaUnreachable), (503, "Down", KafkaUnreachable)],
)
def test_a_refused_role_halts_and_an_outage_is_retried(sts, status, code, kind):
    sts.failure = status, code
    with pytest.raises(kind, match=code):
        clients().admin()
