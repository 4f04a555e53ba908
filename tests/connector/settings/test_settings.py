"""Settings as people really write and save them."""

import codecs
import json
import re

import pytest

from omnifeed.connector.settings.load import _dotted_keys, load_settings
from omnifeed.connector.settings.model import Settings
from omnifeed.store import UsageError
from tests.support.cli import omnifeed
from tests.support.graphs import CHECKOUT

CLEAN = """name: crm
source:
  uri: s3://lake/crm.omni
  branch: team/zoë
format: upsert
poll_interval: 250ms
select:
  types: [Person, On]
  exclude_properties: ["*.body"]
kafka:
  brokers: a:9092,b:9092
  partitions: 3
  client:
    sasl.password: "0123"
"""


@pytest.fixture
def load(tmp_path):
    def load(text, *assignments, **flags):
        path = tmp_path / "omnifeed.yaml"
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return load_settings(str(path), assignments, flags)

    return load


def test_a_character_that_json_escapes_as_a_pair_is_one_character(load):
    where = {"t😀": "mood = '😀'"}
    assert load(json.dumps({"source": {"uri": "db"}, "select": {"where": where}})).select.where == where


def test_a_clean_file_is_read_as_written(load):
    settings = load(CLEAN)
    assert (settings.connector, settings.uri, settings.poll_seconds) == ("crm", "s3://lake/crm.omni", 0.25)
    assert (settings.select.types, settings.select.exclude_properties) == (("Person", "On"), ("*.body",))
    assert (settings.kafka.partitions, settings.kafka.client) == (3, {"sasl.password": "0123"})


@pytest.mark.parametrize(
    "saved",
    [
        codecs.BOM_UTF8 + CLEAN.encode(),
        CLEAN.encode("utf-16"),
        codecs.BOM_UTF16_BE + CLEAN.encode("utf-16-be"),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "  \n").rstrip(),
        CLEAN.replace(": ", ":\xa0").replace("  ", "\xa0 "),
        f"---\n# A comment\n{CLEAN}...\n",
        CLEAN.replace("upsert", "Upsert").replace("250ms", "250 MS"),
        CLEAN.replace("poll_interval", "pollInterval").replace("exclude_properties", "Exclude-Properties"),
        CLEAN.replace("a:9092,b:9092", "[PLAINTEXT://a:9092/, b:9092]"),
        CLEAN.replace("[Person, On]", "Person, On").replace("partitions: 3", 'partitions: "3"'),
        CLEAN.replace('sasl.password: "0123"', "sasl: {password: 0123}"),
        CLEAN.replace("team/zoë", "team/zoë/") + "on_gap:\n",
    ],
    ids=range(13),
)
def test_other_ways_of_saving_it_give_the_same_settings(load, saved):
    assert load(saved) == load(CLEAN)


def test_a_source_with_a_trailing_slash_or_another_case_is_the_same_source(load):
    assert load(CLEAN.replace("s3://lake/crm.omni", "S3://lake/crm.omni/")).uri == "s3://lake/crm.omni"


def test_the_default_name_is_the_sources_with_its_branch(load):
    assert load("source: /data/crm.omni/").connector == "crm"
    assert load("source: {uri: /data/crm.omni, branch: team/x}").connector == "crm-team_x"
    assert load("source: https://host/graphs/crm").connector == "crm"


def test_flags_beat_variables_which_beat_the_file(load, monkeypatch):
    monkeypatch.setenv("OMNIFEED_NAME", "variable")
    monkeypatch.setenv("OMNIFEED_KAFKA_PARTITIONS", "5")
    monkeypatch.setenv("OMNIFEED_KAFKA_CLIENT_SASL_USERNAME", "feed")
    monkeypatch.setenv("OMNIFEED_PORT", "tcp://127.0.0.1:9464")
    settings = load(CLEAN, "select.mask=[*.email, Person.name]", name="flag")
    assert (settings.name, settings.kafka.partitions, settings.format) == ("flag", 5, "upsert")
    assert settings.kafka.client == {"sasl.password": "0123", "sasl.username": "feed"}
    assert settings.select.mask == ("*.email", "Person.name")


def test_a_variable_for_a_topic_config_is_not_taken_for_the_topic_template(load, monkeypatch):
    template = load(CLEAN).kafka.topic
    monkeypatch.setenv("OMNIFEED_KAFKA_TOPIC_CONFIG_MIN_INSYNC_REPLICAS", "2")
    kafka = load(CLEAN).kafka
    assert kafka.topic_config["min.insync.replicas"] == "2"
    assert kafka.topic == template


def test_a_variable_is_text_whatever_it_holds(load, monkeypatch):
    monkeypatch.setenv("SECRET", "a: [b # ${c}\n")
    settings = load("kafka: {client: {sasl.password: '${SECRET}', client.id: '$${SECRET}'}}")
    assert settings.kafka.client == {"sasl.password": "a: [b # ${c}", "client.id": "${SECRET}"}


TEXT_SETTINGS = {
    "source.token": lambda settings: settings.source.token.get_secret_value(),
    "select.hash_key": lambda settings: settings.select.hash_key.get_secret_value(),
    "source.uri": lambda settings: settings.source.uri,
    "source.ca_file": lambda settings: settings.source.ca_file,
    "source.branch": lambda settings: settings.source.branch,
}
LOOKS_LIKE_YAML = ["[abc", "[abc]", "{abc", "{abc}", "{a: b}", '"abc', "'abc", '"a"b', '"a": b', '"a\\qb"']
QUOTED = {'"[abc"': "[abc", "'it''s'": "it's", '"a\\u0062c"': "abc", '"abc" # note': "abc", "'null'": "null"}


@pytest.mark.parametrize("key", TEXT_SETTINGS)
def test_a_text_setting_loses_its_quotes_and_is_otherwise_literal(key, monkeypatch):
    for written, meant in ({text: text for text in LOOKS_LIKE_YAML} | QUOTED).items():
        monkeypatch.setenv("OMNIFEED_" + key.replace(".", "_").upper(), written)
        assert TEXT_SETTINGS[key](load_settings()) == meant
        for spelling in (key, key.title().replace("_", "-")):
            assigned = load_settings(assignments=[f"{spelling}={written}"], variables=False)
            assert TEXT_SETTINGS[key](assigned) == meant


@pytest.mark.parametrize("text", LOOKS_LIKE_YAML)
def test_a_secret_client_option_is_literal(text):
    keys = ("kafka.client.sasl.password", "source.storage_options.google_service_account_key")
    settings = load_settings(assignments=[f"{key}={text}" for key in keys])
    assert settings.kafka.client == {"sasl.password": text}
    assert settings.source.storage_options == {"google_service_account_key": text}


def test_lists_maps_and_null_are_still_yaml(load):
    settings = load(
        "source: {token: abcd}",
        "source={uri: db, key: [id]}",
        "source.token=null",
        "kafka.brokers=[a:1, b:2]",
        "kafka.client.sasl={username: feed}",
        "kafka.client.client.id=[feed",
        "metrics.listen=[::1]:9464",
    )
    assert (settings.source.uri, settings.source.key, settings.source.token) == ("db", ("id",), None)
    assert (settings.kafka.brokers, settings.metrics.listen) == ("a:1,b:2", "[::1]:9464")
    assert settings.kafka.client == {"sasl.username": "feed", "client.id": "[feed"}


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("kafka: {partitons: 3}", "Did you mean kafka.partitions?"),
        ("brokers: a:9092", "Did you mean kafka.brokers?"),
        ("kafka: {partitions: many}", "kafka.partitions is wrong"),
        (
            "format: avro",
            "'debezium', 'debezium-schema', 'debezium-avro', 'upsert', 'upsert-avro' or 'omnigraph'",
        ),
        ("start: yesterday", "after:<commit>"),
        ("poll_interval: soon", "such as 100ms"),
        ("name: a.b", "letters, digits"),
        ("name: a\nname: b", "Line 2"),
        ("name: a\n---\nname: b", "2 YAML documents"),
        ("kafka:\n\tpartitions: 3", "not tabs"),
        ("```yaml\nname: a\n```", "Markdown fence"),
        ("- name", "does not hold settings"),
        ("source: {token: '${NOT_SET_ANYWHERE}'}", "NOT_SET_ANYWHERE, which is not set"),
        ("select: {hash: [Person.name]}", "hash_key"),
        ("kafka: {client: {acks: 1}}", "exactly-once"),
        ("kafka: {client: {isolation.level: read_uncommitted}}", "exactly-once"),
        ("kafka: {client: {transactional.id: mine}}", "exactly-once"),
        ("format: upsert\nkafka: {tombstones: false}", "tombstone"),
        ("name: zoë".encode("latin-1"), "Save the file as UTF-8"),
        ("name: a".encode("utf-32"), "Save the file as UTF-8"),
        ("name: a\n\x1a", "Line 2"),
    ],
)
def test_wrong_settings_are_refused_with_the_cause(load, text, words):
    with pytest.raises(UsageError) as error:
        load(text)
    assert words in str(error.value)


@pytest.mark.parametrize(
    "text",
    [
        "source: {token: [hunter2222]}",
        "source:\n  token: *hunter2222",
        "source:\n  token: !hunter2222!x y",
        "source:\n  token: a${hunter2222}",
        "select:\n  hash_key: a${hunter2222}",
        "kafka:\n  client:\n    sasl.password: hunter2222: x",
        "kafka:\n  client:\n    sasl.password:hunter2222",
        "source:\n  token:hunter2222\n  uri: x",
        "source: {uri: 's3://me:hunter2222@/'}\nviews: 3",
    ],
)
def test_a_mistake_beside_a_secret_does_not_show_it(tmp_path, text):
    (tmp_path / "s.yaml").write_text(text)
    result = omnifeed("changes", "-c", tmp_path / "s.yaml", status=2)
    assert "hunter2222" not in result.stderr + result.stdout


def test_the_docs_describe_every_setting_and_no_other():
    described = re.findall(r"^\| `([a-z_.]+)` \|", (CHECKOUT / "docs/settings.md").read_text(), re.M)
    assert sorted(described) == sorted(_dotted_keys(Settings, ""))


def test_a_uri_through_which_lance_would_write_is_refused_with_the_one_that_reads():
    access = {
        "aws_endpoint": "http://127.0.0.1:1",
        "dynamodb_endpoint": "http://127.0.0.1:1",
        "allow_http": "true",
    }
    keys = {"aws_region": "us-east-1", "aws_access_key_id": "none", "aws_secret_access_key": "no-secret"}
    uri = "S3+DDB://lake/t.lance/?ddbTableName=commits"
    result = omnifeed("changes", uri, settings={"source.storage_options": access | keys}, status=2)
    assert "Use s3://lake/t.lance, which" in result.messages
