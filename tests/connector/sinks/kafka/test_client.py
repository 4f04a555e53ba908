"""Where librdkafka and the brokers do something other than what their interface suggests."""

import socket
import threading
from contextlib import closing
from http.server import BaseHTTPRequestHandler, HTTPServer

import pyarrow as pa
import pytest
from confluent_kafka import KafkaError, KafkaException, Producer
from confluent_kafka.admin import NewTopic

from omnifeed.connector.formats.events import Message
from omnifeed.connector.runtime.kafka_target import KafkaTarget
from omnifeed.connector.settings.model import Settings
from omnifeed.connector.sinks.kafka.checkpoints import read_checkpoint
from omnifeed.connector.sinks.kafka.clients import Clients
from omnifeed.connector.sinks.kafka.errors import KafkaUnreachable
from omnifeed.connector.sinks.kafka.producer import Renew, Transactions
from omnifeed.connector.sinks.kafka.topics import Topics
from omnifeed.store.errors import Halt
from omnifeed.store.model import MAX_TYPES
from tests.connector.formats.test_large_records import noise
from tests.consumers.secured import certificate
from tests.faults.kafka_proxy import END_TRANSACTION, LIST_OFFSETS, KafkaProxy, Request
from tests.support.cli import Connector
from tests.support.kafka import Cluster, admin
from tests.support.processes import wait_until
from tests.support.topics import Published
from tests.support.writer import GraphWriter


def clients(brokers, name, **kafka):
    return Clients(Settings.model_validate({"name": name, "kafka": {"brokers": brokers, **kafka}}))


def create(brokers, topic, config=None):
    client = admin(brokers)
    client.create_topics([NewTopic(topic, 1, config=config or {})])[topic].result()
    wait_until(lambda: topic in client.list_topics(timeout=10).topics, "the topic")


@pytest.fixture
def graph(tmp_path):
    graph = GraphWriter(tmp_path / "g.omni", {"Doc": {"body": pa.string()}})
    graph.commit(append={"Doc": [{"id": f"d{n}", "body": noise(200)} for n in range(300)]})
    return graph


@pytest.fixture
def proxy(kafka):
    with KafkaProxy(kafka.brokers) as proxy:
        yield proxy


@pytest.fixture
def few_renewals(monkeypatch):
    """A connector that renews its producer for ever fails the test, and one that retries gives up at once."""
    take_over, left = KafkaTarget._take_over, iter(range(20))

    def counted(*arguments):
        assert next(left, None) is not None, "It renews its producer without end."
        return take_over(*arguments)

    monkeypatch.setattr(KafkaTarget, "_take_over", counted)
    monkeypatch.setattr("omnifeed.connector.runtime.service.ONCE_PATIENCE_SECONDS", 0)


def test_a_lost_request_for_offsets_is_not_taken_for_an_empty_topic(graph, kafka, proxy, name, monkeypatch):
    Connector(graph.path, kafka.brokers, name).once()
    topics = Topics(clients(proxy.brokers, name))
    lost = proxy.trap(lambda request: request.api == LIST_OFFSETS, Request.hang_up)
    assert sum(map(len, topics.replay(f"{name}.node.Doc"))) == 300
    assert lost.sprung.is_set()

    monkeypatch.setattr("omnifeed.connector.sinks.kafka.topics.TIMEOUT", 2)
    proxy.trap(lambda request: request.api == LIST_OFFSETS, Request.hang_up, once=False)
    with pytest.raises(KafkaUnreachable, match="find the end"):
        read_checkpoint(topics)


@pytest.mark.parametrize("setting", ["socket.timeout.ms", "connections.max.idle.ms"])
def test_a_commit_that_the_client_quietly_sent_again_spends_the_producer(proxy, name, setting):
    topics = Topics(clients(proxy.brokers, name, client={setting: "2000"}))
    topics.prepare()
    transactions = Transactions(topics)

    def publish():
        transactions.begin()
        transactions.send(Message(topics.own("schema"), b"key", b"value"))
        transactions.commit()

    try:
        publish()
        proxy.trap(lambda request: request.api == END_TRANSACTION, lambda _: None)
        publish()
        with pytest.raises(Renew):
            transactions.begin()
    finally:
        transactions.discard()


@pytest.fixture
def unreadable_limits(monkeypatch, few_renewals):
    """As without the ACL DescribeConfigs."""
    monkeypatch.setattr(Topics, "configs", lambda *_: {})


def test_a_refused_first_checkpoint_halts_with_its_cause(graph, kafka, name, unreadable_limits):
    create(kafka.brokers, f"{name}.checkpoint", {"cleanup.policy": "compact", "max.message.bytes": "200"})
    message = Connector(graph.path, kafka.brokers, name).once(status=3).messages
    assert f"max.message.bytes of the topic {name}.checkpoint" in message


def test_a_refused_batch_does_not_make_its_small_records_oversized(graph, kafka, name, unreadable_limits):
    create(kafka.brokers, f"{name}.node.Doc", {"max.message.bytes": "20000"})
    connector = Connector(graph.path, kafka.brokers, name)
    connector.once()
    assert len(Published(connector).check().replay("node.Doc")) == 300


def test_a_record_over_the_clients_usual_reply_size_is_read_back(kafka, name):
    topic, size = f"{name}.node.Doc", 100_100_000
    create(kafka.brokers, topic, {"max.message.bytes": str(2 * size)})
    producer = Producer({"bootstrap.servers": kafka.brokers, "message.max.bytes": 2 * size})
    producer.produce(topic, bytes(size), b"key")
    assert producer.flush(60) == 0
    topics = Topics(clients(kafka.brokers, name))
    topics.patience = 10
    try:
        assert [len(stored.value or b"") for batch in topics.replay(topic) for stored in batch] == [size]
    finally:
        topics.admin.delete_topics([topic])[topic].result()


def test_the_topics_of_the_most_types_can_be_tried(kafka, name):
    Topics(clients(kafka.brokers, name)).try_creating([f"{name}.node.T{n}" for n in range(MAX_TYPES)])


def test_a_name_that_collides_with_a_strangers_topic_halts(graph, kafka, name, few_renewals):
    create(kafka.brokers, f"{name}_node_Doc")
    message = Connector(graph.path, kafka.brokers, name).once(status=3).messages
    assert f"collides with existing topic: {name}_node_Doc" in message


def test_tiered_storage_is_not_asked_of_the_compacted_own_topics(kafka, name):
    config = {"cleanup.policy": "delete", "remote.storage.enable": "true"}
    assert len(Topics(clients(kafka.brokers, name, topic_config=config)).prepare()) == 4


@pytest.mark.slow
def test_a_client_certificate_that_is_refused_after_the_handshake_halts(tmp_path, name):
    """Under TLS 1.3 the client's side of the handshake is over before the broker has judged it."""
    authority, keystore = certificate(tmp_path, "broker")
    stranger, key = certificate(tmp_path, "stranger")
    tls = {"keystore.type": "PEM", "keystore.location": keystore, "client.auth": "required"}
    tls |= {"truststore.type": "PEM", "truststore.location": authority}
    properties = {f"listener.name.secure.ssl.{setting}": value for setting, value in tls.items()}
    with Cluster(properties=properties, listeners={"SECURE": "SSL"}) as cluster:

        def connect(**files):
            client = {f"ssl.{kind}.location": str(path) for kind, path in {"ca": authority, **files}.items()}
            clients(cluster.bootstrap("SECURE"), name, client={"security.protocol": "SSL", **client}).admin()

        connect(certificate=authority, key=keystore)
        for files in ({}, {"certificate": stranger, "key": key}):
            with pytest.raises(Halt, match="TLS handshake"):
                connect(**files)


class RefusingIssuer(BaseHTTPRequestHandler):
    def do_POST(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        self.send_response(401)
        self.end_headers()
        self.wfile.write(b'{"error":"invalid_client"}')


def test_a_token_issuer_that_is_down_is_waited_for_and_one_that_refuses_is_not(kafka, name, monkeypatch):
    def connect(port):
        client = {
            "security.protocol": "SASL_PLAINTEXT",
            "sasl.mechanism": "OAUTHBEARER",
            "sasl.oauthbearer.method": "oidc",
            "sasl.oauthbearer.client.id": "feed",
            "sasl.oauthbearer.client.secret": "secret",
            "sasl.oauthbearer.token.endpoint.url": f"http://127.0.0.1:{port}/token",
        }
        clients(kafka.brokers, name, client=client).admin()

    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr("omnifeed.connector.sinks.kafka.clients.TIMEOUT", 0)
    with closing(socket.socket()) as deaf:
        deaf.bind(("127.0.0.1", 0))
        with pytest.raises(KafkaUnreachable, match="OAUTHBEARER token"):
            connect(deaf.getsockname()[1])
    with HTTPServer(("127.0.0.1", 0), RefusingIssuer) as issuer:
        threading.Thread(target=issuer.handle_request, daemon=True).start()
        with pytest.raises(Halt, match="invalid_client"):
            connect(issuer.server_port)


@pytest.mark.parametrize("code", ["INVALID_REPLICATION_FACTOR", "TOPIC_AUTHORIZATION_FAILED"])
def test_a_brokers_sentence_gets_no_second_full_stop(code):
    refusal = KafkaException(KafkaError(getattr(KafkaError, code), "The broker says no."))
    assert "create t: The broker says no. " in str(clients("unused:1", "crm").translate(refusal, "create t"))
