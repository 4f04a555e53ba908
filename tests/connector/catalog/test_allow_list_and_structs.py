"""`select.properties`, and the rules that name a field of a struct."""

import random

import lance
import pyarrow as pa
import pytest

from omnifeed.connector.catalog.struct_fields import paths_in, type_without
from omnifeed.connector.catalog.type_names import type_name
from omnifeed.feed.structs import without_fields
from omnifeed.store.errors import Halt
from tests.connector.pipeline.test_every_source import source  # noqa: F401
from tests.support.cli import Connector, omnifeed
from tests.support.hidden import review_in
from tests.support.memory import InMemory
from tests.support.subscriber import KEYED, Replica
from tests.support.tables import changes, merge, summary, write
from tests.support.writer import GraphWriter


def doc(id, tenant="a", author="secret", city="Oslo"):
    metadata = {"tenant": tenant, "author": author, "place": {"city": city, "zip": 1}}
    return {"id": id, "title": "t", "metadata": metadata, "chunks": [{"text": "x", "by": author}] * id}


def docs(*rows):
    return pa.Table.from_pylist(rows)


@pytest.fixture
def path(tmp_path):
    write(tmp_path / "t.lance", docs(doc(1), doc(2)))
    return tmp_path / "t.lance"


def following(path, **rules):
    return InMemory(path, {"source.key": ["id"], **select(**rules)})


def select(**rules):
    return {f"select.{name}": value for name, value in rules.items()}


def everything(memory, start=0):
    return b"".join(record.value or b"" for record in memory.topics["crm.table.t"][start:])


def test_a_new_column_is_private_until_it_is_listed(source):  # noqa: F811
    memory = InMemory(source.uri, source.settings | select(properties=["Person.age"]))
    memory.run()
    source.add_column()
    memory.run()
    assert memory.published.replay(source.topic) == {"a": {"id": "a", "age": 1}, "b": {"id": "b", "age": 2}}
    assert len(memory.published.values("schema")) == 1
    memory.run(select(properties=["Person.age", "person.CITY"]))
    assert memory.published.check().replay(source.topic)["a"] == {"id": "a", "age": 1, "city": None}


def test_other_types_keys_and_endpoints_stay_and_views_follow(tmp_path):
    graph = GraphWriter(
        tmp_path / "g.omni",
        {"P": {"age": pa.int32(), "pay": pa.int32()}},
        {"K": ["P", "P", {"w": pa.int32()}]},
    )
    graph.commit(
        upsert={"P": [{"id": "a", "age": 1, "pay": 2}], "K": [{"id": "k", "src": "a", "dst": "a", "w": 3}]}
    )
    memory = InMemory(graph.path, {"views": {"v": {"path": ["K"]}}, **select(properties=["P.age"])})
    memory.run()
    assert memory.published.replay("edge.K")["k"]["w"] == 3
    memory.run(select(properties=["P.age", "K.id"]))
    assert memory.published.replay("edge.K")["k"] == {"id": "k", "src": "a", "dst": "a"}
    assert list(memory.published.replay("view.v")["k"]) == ["id", "n0_id", "n0_age", "n1_id", "n1_age"]


def test_the_list_follows_a_rename_but_not_a_guess(tmp_path):
    write(path := tmp_path / "t.lance", {"id": [1], "a": ["open"], "b": ["secret"]})
    lance.dataset(path).alter_columns({"path": "b", "name": "c"})
    lance.dataset(path).alter_columns({"path": "a", "name": "b"})
    assert changes(path, settings=select(properties=["t.b"])).lines[0]["after"] == {"id": 1, "a": "open"}
    write(path, {"id": [1], "z": ["new"]}, "overwrite")  # Lance gives z the id that a had.
    assert changes(path, settings=select(properties=["t.z"])).lines[0]["after"] == {"id": 1}


@pytest.mark.parametrize(
    "rules", [{"properties": ["t.b"]}, {"mask": ["t.a"]}, {"exclude_properties": ["t.a"]}], ids=str
)
@pytest.mark.parametrize("commits", [["ac", "ba", "cb"], ["ab ba"]], ids=["in steps", "at once"])
def test_columns_that_traded_names_are_told_apart_after_a_compaction(tmp_path, rules, commits):
    for id in (1, 2, 3):
        write(path := tmp_path / "t.lance", {"id": [id], "a": ["open"], "b": ["secret"]})
    for renames in commits:
        lance.dataset(path).alter_columns(*({"path": old, "name": new} for old, new in renames.split()))
    lance.dataset(path).optimize.compact_files()
    write(path, {"id": [4], "b": ["open"], "a": ["secret"]})
    printed = changes(path, settings=select(**rules))
    assert "secret" not in printed.stdout
    assert {line["after"]["id"] for line in printed.lines} == {1, 2, 3, 4}
    if "properties" in rules:
        assert printed.lines[0]["after"] == {"id": 1, "a": "open"}


def test_an_overwrite_in_another_order_is_published_once_it_is_reviewed(tmp_path):
    write(path := tmp_path / "t.lance", {"id": [1], "a": ["open"], "b": ["secret"]})
    write(path, {"id": [1], "b": ["secret"], "a": ["open"]}, "overwrite")
    write(path, {"id": [2], "b": ["secret"], "a": ["open"]})
    halted = changes(path, settings=select(properties=["t.a"]), status=3)
    assert not halted.lines
    printed = changes(path, settings=select(properties=["t.a"]) | review_in(halted.messages))
    assert [line["after"] for line in printed.lines] == [{"id": id, "a": "open"} for id in (1, 2)]


@pytest.mark.parametrize(
    ("rules", "expected"),
    [
        ({"properties": ["t.metadata.tenant"]}, {"metadata": {"tenant": "a"}}),
        ({"properties": ["t.*.place.zip", "t.chunks.text"]}, {"metadata": {"place": {"zip": 1}}, "chunks": [{"text": "x"}]}),
        (
            {"properties": ["t.metadata"], "mask": ["t.Metadata.author"], "exclude_properties": ["t.metadata.place.*"]},
            {"metadata": {"tenant": "a", "author": "****"}},
        ),
        (
            {"properties": ["t.chunks"], "hash": ["t.chunks"], "hash_key": "k", "mask": ["*.*.by"],
             "exclude_properties": ["t.chunks.text"]},
            {"chunks": [{"by": "****"}]},
        ),
        ({"exclude_properties": ["t.metadata", "t.chunks.*"], "mask": ["t.*t*"]}, {"title": "****"}),
    ],
)  # fmt: skip
def test_rules_reach_into_structs_and_lists(path, rules, expected):
    settings, expected = {"source.key": ["id"], **select(**rules)}, {"id": 1} | expected
    assert changes(path, settings=settings).lines[0]["after"] == expected
    assert omnifeed("get", path, "t", 1, settings=settings).lines == [expected]
    replica = Replica(path, KEYED | {"select": rules})
    replica.pull()
    assert replica.types["t"][1,] == expected


def test_a_wildcard_stays_out_of_structs_and_a_wrong_path_lists_the_right_ones(path):
    refused = changes(path, settings=select(mask=["t.*author"]), status=2).messages
    assert "matches nothing" in refused and "t.metadata.place.city" in refused
    assert "matches nothing" in changes(path, settings=select(properties=["t.metadata.x"]), status=2).messages


def test_a_change_to_an_excluded_field_alone_is_no_event(path):
    merge(path, docs(doc(1, author="other"), doc(2, tenant="b", author="other")))
    settings = {"source.key": ["id"], **select(exclude_properties=["t.metadata.author", "t.chunks.by"])}
    assert summary(changes(path, settings=settings).lines) == "c1 c2 u2"
    (entry,) = omnifeed("log", path, "--json", "-n", 1, settings=settings).lines
    assert entry["changes"]["t"]["update"] == 1
    assert summary(changes(path, settings=settings | {"source.key": "none"}).lines[2:]).count(" ") == 1


@pytest.mark.parametrize("key", [["id"], "none"], ids=["keyed", "keyless"])
@pytest.mark.parametrize("rule", ["mask", "hash", "exclude_properties"])
@pytest.mark.slow
def test_a_new_rule_publishes_the_rows_again_and_no_delete_repeats_the_field(path, rule, key):
    memory = InMemory(path, {"source.key": key, "on_gap": "diff"} | select(exclude_properties=["t.chunks"]))
    memory.run()
    start = len(memory.topics["crm.table.t"])
    rules = select(hash_key="k", where={"t": "id = 1"}) | select(**{rule: ["t.metadata.author", "t.chunks"]})
    memory.run(rules)
    assert b"secret" not in everything(memory, start) and b'"op":"d"' in everything(memory, start)
    metadata = memory.published.values("schema")[-1]["columns"][2]
    if rule == "exclude_properties":
        assert "author" not in metadata["type"] and "fields" not in metadata
    else:
        assert metadata["fields"] == [{"path": ["author"], "treatment": rule}]
    assert memory.run(rules) == 0


def test_a_rule_follows_its_column_and_its_renamed_field(path):
    memory = following(path, mask=["t.metadata.author"], exclude_properties=["t.chunks"])
    memory.run()
    lance.dataset(path).alter_columns({"path": "metadata", "name": "meta"})
    memory.run()
    lance.dataset(path).alter_columns({"path": "meta.author", "name": "writer"})
    memory.run()
    assert memory.published.replay("table.t")[1]["meta"]["writer"] == "****"
    memory.run(select(mask=["t.meta.writer"]))
    assert memory.published.replay("table.t")[1]["meta"]["writer"] == "****"
    assert b"secret" not in everything(memory)
    assert "secret" not in changes(path, settings=select(mask=["t.meta.writer", "t.chunks"])).stdout


def test_a_new_field_is_private_and_changes_no_record(path):
    memory = following(path, properties=["t.metadata.tenant"])
    memory.run()
    write(path, {"id": [1, 2], "metadata": [{"ssn": "secret", "tenant": "a"}] * 2}, "overwrite")
    with pytest.raises(Halt, match=r"where metadata\.tenant came from") as halt:
        memory.run()
    memory.run(review_in(str(halt.value)))
    assert summary(memory.published.events()) == "r1 r2"


def test_verify_and_ddl_know_the_fields(path, kafka, name):
    rules = select(
        properties=["t.metadata.tenant", "t.metadata.author"], hash=["t.metadata.author"], hash_key="k"
    )
    connector = Connector(path, kafka.brokers, name, {"source.key": ["id"]})
    connector.once(settings=rules)
    connector("verify", settings=select(hash_key="k"))
    assert "hash_key" in connector("verify", status=2).messages
    assert "`metadata` ROW<`tenant` STRING, `author` STRING>," in connector("ddl", "--for", "flink").stdout


def random_type(rng, depth):
    kind = rng.choice(["struct", "struct", "list", "large", "fixed"]) if depth else "leaf"
    if kind == "leaf":
        return rng.choice(
            [pa.int32(), pa.decimal128(5, 2), pa.timestamp("ms", "UTC"), pa.map_(pa.string(), pa.int8())]
        )
    if kind == "struct":
        names = rng.sample(["a", 'b", <', "c: >", "\\"], 3)
        return pa.struct({name: random_type(rng, rng.randrange(depth)) for name in names})
    item = random_type(rng, depth - 1)
    return {"list": pa.list_(item), "large": pa.large_list(item), "fixed": pa.list_(item, 2)}[kind]


def random_value(rng, type):
    if rng.random() < 0.2 or pa.types.is_map(type):
        return None
    if pa.types.is_struct(type):
        return {field.name: random_value(rng, field.type) for field in type}
    if type.num_fields:
        return [
            random_value(rng, type.value_type) for _ in range(getattr(type, "list_size", rng.randrange(3)))
        ]
    return rng.randrange(100)


def removed(value, path):
    if isinstance(value, list):
        return [removed(item, path) for item in value]
    return value and {
        k: removed(v, path[1:]) if k == path[0] else v for k, v in value.items() if (k,) != path
    }


def test_removing_a_field_agrees_with_brute_force_and_with_the_name_of_the_type():
    rng, tried = random.Random(0), 0
    for _ in range(60):
        type = random_type(rng, 3)
        values = pa.array([random_value(rng, type) for _ in range(8)], type)[rng.randrange(3) :]
        for path in paths_in(type_name(type)):
            found, tried = without_fields(values, [path]), tried + 1
            assert found.to_pylist() == [removed(value, path) for value in values.to_pylist()]
            assert type_name(found.type) == type_without(type_name(type), [path])
    assert tried > 100
