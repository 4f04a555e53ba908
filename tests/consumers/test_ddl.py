"""What `omnifeed ddl` prints. test_flink.py runs it."""

import re
from pathlib import Path

import lance
import pyarrow as pa
import pytest

from tests.consumers.tables import CASES, write_every_type
from tests.support.cli import Connector, omnifeed
from tests.support.processes import free_port
from tests.support.standin import StandIn
from tests.support.standin_graphs import recorded as served

DOCS = Path(__file__).parents[2] / "docs/consuming.md"


def ddl(*arguments, **options):
    return omnifeed("ddl", "--for", "flink", *arguments, **options)


def tables(result):
    """By table: its columns' types, and its topic."""
    found = re.findall(
        r"CREATE TABLE `(.*?)` \(\n(.*?)\n\) WITH .*?'topic' = '(.*?)'", result.stdout, re.DOTALL
    )
    return {name: (dict(re.findall(r"(?m)^  `(.*?)` (.*),$", body)), topic) for name, body, topic in found}


def test_the_manual_shows_what_is_printed(recorded):
    (shown,) = re.findall(r"```sql\n(.*?)\n```", DOCS.read_text(), re.DOTALL)
    result = ddl(recorded("basics").graph, "--name", "crm", settings={"select.types": ["Knows"]})
    assert result.stdout.strip() == shown


def test_every_arrow_type_has_a_flink_type(tmp_path):
    result = ddl(write_every_type(tmp_path / "every.lance").uri, settings={"source.key": ["n"]})
    assert tables(result)["every"][0] == {"n": "INT"} | {name: case.flink for name, case in CASES.items()}


def test_a_server_gives_the_tables_of_its_files(recorded):
    types = recorded("types")
    with StandIn(served(types)) as server:
        assert tables(ddl(server.url, "--name", "crm")) == tables(ddl(types.graph, "--name", "crm"))


def test_hidden_properties_and_views_are_declared_as_they_are_published(recorded):
    settings = {
        "select": {"exclude_properties": ["Person.city"], "hash": ["Person.age"], "hash_key": "k" * 32},
        "views": {"Company": {"path": ["WorksAt"], "properties": ["Person.age", "Company.staff"]}},
    }
    found = tables(ddl(recorded("basics").graph, "--name", "crm", settings=settings))
    assert found["Person"][0] == {"id": "STRING", "age": "INT", "handle": "STRING", "name": "STRING"}
    assert (found["node.Company"][1], found["view.Company"][1]) == ("crm.node.Company", "crm.view.Company")
    assert {"n0_age": "INT", "n1_staff": "BIGINT"}.items() <= found["view.Company"][0].items()


def test_the_brokers_alone_tell_the_format_and_the_topic_that_a_renamed_type_kept(recorded, kafka, name):
    schema = recorded("schema")
    Connector(schema.graph, kafka.brokers, name, {"start": "beginning", "format": "upsert"}).once()
    result = ddl("--brokers", kafka.brokers, "--name", name)
    stored, fresh = tables(result), tables(ddl(schema.graph, "--name", name))
    assert {t: columns for t, (columns, _) in stored.items()} == {
        t: columns for t, (columns, _) in fresh.items()
    }
    assert len([table for table in stored if stored[table][1] != fresh[table][1]]) == 1
    assert result.stdout.count("'upsert-kafka'") == len(stored)


def test_with_brokers_out_of_reach_it_warns_and_prints_no_secret(recorded, monkeypatch):
    monkeypatch.setattr("omnifeed.connector.sinks.kafka.clients.TIMEOUT", 0)
    login = {"sasl.mechanism": "SCRAM-SHA-256", "sasl.username": "feed-7", "sasl.password": "correct-horse"}
    settings = {"kafka.client": {"security.protocol": "sasl_ssl", **login}}
    result = ddl(recorded("basics").graph, "--brokers", f"127.0.0.1:{free_port()}", settings=settings)
    assert "does not answer" in result.messages
    assert 'ScramLoginModule required username="<USERNAME>" password="<PASSWORD>";' in result.stdout
    assert not re.search("feed-7|horse", result.stdout + result.stderr)


@pytest.mark.parametrize("format", ["debezium-schema", "omnigraph"])
def test_a_format_that_flink_cannot_read_is_refused(recorded, format):
    assert "`format: debezium`" in ddl(recorded("basics").graph, "--format", format, status=2).messages


def test_a_name_that_sql_cannot_spell_is_refused(tmp_path):
    dataset = lance.write_dataset(pa.table({"n": [1], "a\nb": [2]}), tmp_path / "odd.lance")
    assert "cannot represent" in ddl(dataset.uri, settings={"source.key": ["n"]}, status=2).messages
