"""A declared key that lies inside a struct."""

import lance
import pyarrow as pa
import pytest

from omnifeed.store.errors import OmnifeedError, UsageError
from tests.support.cli import omnifeed
from tests.support.memory import InMemory
from tests.support.tables import changes, replace_file, summary, write

KEY = {"lance-schema:unenforced-primary-key": "true"}
REF = pa.struct([pa.field("id", pa.int64(), False, KEY), ("note", pa.string())])
OWNER = pa.struct([pa.field("ref", REF, False), ("email", pa.string())])
SCHEMA = pa.schema([pa.field("owner", OWNER, False), ("text", pa.string())])
ID = "owner.ref.id"


def rows(*ids, text="a"):
    owners = [{"ref": {"id": id, "note": "n"}, "email": "ada@example.org"} for id in ids]
    return pa.table({"owner": owners, "text": [text] * len(ids)}, SCHEMA)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "t.lance"


@pytest.mark.parametrize(("file_format", "count"), [("2.0", 4), ("2.2", 4), ("2.2", 300)])
def test_changes_are_keyed_by_the_field(path, file_format, count):
    table = write(path, rows(*reversed(range(count))), data_storage_version=file_format)
    connector = InMemory(path)
    connector.run()
    table.insert(rows(1000))
    table.update({"text": "'b'"}, "owner.ref.id IN (0, 2)")
    table.delete("owner.ref.id = 1")
    table.optimize.compact_files()
    connector.run()
    published = connector.published
    assert summary(published.events()[count:], ID) == "c1000 u0 u2 d1"
    assert connector.topics["crm.table.t"][0].key == b'{"owner.ref.id":0}'
    expected = {row["owner"]["ref"]["id"]: row for row in table.to_table().to_pylist()}
    assert published.replay("table.t") == {id: {ID: id, **row} for id, row in expected.items()}
    assert "ada@example.org" in omnifeed("get", path, "t", "2").stdout


def test_a_key_with_a_column_and_a_field_whose_name_needs_quotes(path):
    inner = pa.field("s", pa.struct([pa.field("a.`B", pa.string(), False, KEY)]), False)
    schema = pa.schema([pa.field("n", pa.int64(), False, KEY), inner])
    write(path, pa.table({"n": [1, 1], "s": [{"a.`B": "x"}, {"a.`B": "y"}]}, schema))
    assert summary(changes(path, key=[]).lines, "s.a.`B") == "cx cy"


def test_a_repeated_key_is_found(path):
    write(path, rows(1, 1))
    assert "more than one row with the key 1" in changes(path, key=[], status=3).messages


@pytest.mark.parametrize("setting", ["select.mask", "select.exclude_properties"])
@pytest.mark.parametrize("name", ["owner", "OWNER.ref", ID])
def test_no_rule_hides_the_key_or_a_struct_around_it(path, setting, name):
    write(path, rows(1))
    connector = InMemory(path, {setting: [f"t.{name}"]})
    with pytest.raises(UsageError, match="part of a key"):
        connector.run()
    assert "crm.table.t" not in connector.topics


@pytest.mark.parametrize(
    "settings",
    [
        {"select.mask": ["t.owner.email"]},
        {"select.exclude_properties": ["t.owner.email", "t.text"]},
        {"select.mask": ["t.*"]},
        {"select.properties": ["t.text"]},
    ],
)
def test_the_fields_beside_the_key_can_be_hidden(path, settings):
    write(path, rows(1))
    connector = InMemory(path, settings)
    connector.run()
    lance.dataset(path).insert(rows(2))
    connector.run()
    assert summary(connector.published.events(), ID) == "r1 c2"
    assert not any(b"example.org" in record.value for record in connector.topics["crm.table.t"])


def test_a_key_in_a_packed_struct_that_is_replaced_in_place(path):
    inner = pa.struct([pa.field("id", pa.int64(), False, KEY), pa.field("n", pa.int64(), False)])
    schema = pa.schema([pa.field("s", inner, False, {"packed": "true"})])
    first, second = (pa.table({"s": [{"id": id, "n": 0}]}, schema) for id in (1, 2))
    replace_file(write(path, first), 0, second)
    assert summary(changes(path, key=[]).lines, "s.id") == "c1 d1 c2"


def test_a_masked_field_does_not_become_the_key_under_another_name(path):
    inner = pa.struct([pa.field("email", pa.string(), False)])
    schema = pa.schema([("n", pa.int64()), pa.field("s", inner, False)])
    table = write(path, pa.table({"n": [1], "s": [{"email": "ada@example.org"}]}, schema))
    connector = InMemory(path, {"source.key": ["n"], "select.mask": ["t.s.email"]})
    connector.run()
    table.alter_columns({"path": "s", "name": "contact"})
    connector.run()
    with pytest.raises(OmnifeedError, match="key"):
        connector.run({"source.key": ["contact.email"]})
    assert not any(b"example.org" in record.key for record in connector.topics["crm.table.t"])
