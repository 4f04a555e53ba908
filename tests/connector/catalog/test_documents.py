"""Documents as users meet them: in settings, commands and topics."""

import json

import pyarrow as pa
import pytest

from omnifeed.connector import subscribe
from omnifeed.store.errors import Halt, UsageError
from tests.support.cli import Connector, omnifeed
from tests.support.documents import COMPANY
from tests.support.graphs import Player
from tests.support.memory import InMemory
from tests.support.registry import StandInRegistry, reader
from tests.support.topics import Published
from tests.support.writer import GraphWriter

STAFF = {"path": ["~WorksAt"]}
HEADCOUNT = STAFF | {"aggregate": "count"}


def company(**include):
    properties = ["Company.name", "Person.name", "WorksAt.role"]
    return {"views": {"company": {"root": "Company", "properties": properties, "include": include}}}


def exported(graph, settings, view="company", *more):
    lines = omnifeed("export", graph, "--view", view, *more, settings=settings).lines
    return {line["data"]["id"]: line["data"] for line in lines}


@pytest.fixture
def crm(tmp_path):
    graph = GraphWriter(
        tmp_path / "g.omni",
        {"Person": {"name": pa.string(), "age": pa.int64()}, "Company": {"name": pa.string()}},
        {"WorksAt": ("Person", "Company", {"role": pa.string()})},
    )
    graph.commit(
        append={
            "Person": [{"id": "ada", "name": "Ada", "age": 36}, {"id": "bo", "name": "Bo", "age": 17}],
            "Company": [{"id": id, "name": id.title()} for id in ("acme", "idle", "zeta")],
            "WorksAt": [
                {"id": "w-ada", "src": "ada", "dst": "acme", "role": "engineer"},
                {"id": "w-bo", "src": "bo", "dst": "zeta", "role": "intern"},
            ],
        }
    )
    return graph


ADULTS = company(staff=STAFF | {"where": "age >= 18", "order_by": "name", "limit": 100}, headcount=HEADCOUNT)
ADA = {"id": "ada", "name": "Ada", "edge": {"id": "w-ada", "role": "engineer"}}
DOCUMENTS = {
    "acme": {"id": "acme", "name": "Acme", "staff": [ADA], "headcount": 1},
    "idle": {"id": "idle", "name": "Idle", "staff": [], "headcount": 0},
    "zeta": {"id": "zeta", "name": "Zeta", "staff": [], "headcount": 1},
}


@pytest.mark.parametrize(
    "format", ["debezium", "debezium-schema", "debezium-avro", "upsert", "upsert-avro", "omnigraph"]
)
def test_every_format_has_the_documents_and_can_be_verified(crm, kafka, name, format):
    after = {
        "debezium": lambda record: record["after"],
        "debezium-schema": lambda record: record["payload"]["after"],
        "upsert": lambda record: record,
        "omnigraph": lambda record: {"id": record["id"], **record["after"]["properties"]},
    }[format.removesuffix("-avro")]
    with StandInRegistry() as registry, reader(registry.url) as decode:
        is_avro = format.endswith("avro")
        settings = ADULTS | {"format": format} | ({"schema_registry.url": registry.url} if is_avro else {})
        connector = Connector(crm.path, kafka.brokers, name, settings)
        connector.once()
        crm.commit(delete={"WorksAt": ["w-ada"]})
        connector.once()
        connector("verify")
        records = Published(connector).topics["view.company"]
        found = [after((decode if is_avro else json.loads)(record.value)) for record in records]
    if (
        is_avro or format == "debezium-schema"
    ):  # Connect's sinks take no nested structs, so each is JSON text.
        found = [document | {"staff": list(map(json.loads, document["staff"]))} for document in found]
    emptied = DOCUMENTS["acme"] | {"staff": [], "headcount": 0}
    assert sorted(found, key=lambda document: document["id"]) == [
        DOCUMENTS["acme"],
        emptied,
        *list(DOCUMENTS.values())[1:],
    ]


def test_a_subscriber_gets_nested_arrow(crm):
    with subscribe(crm.path, follow=False, settings=ADULTS | {"select": {"types": ["company"]}}) as batches:
        rows = pa.concat_tables(batch.upserts for batch in batches if len(batch.upserts))
    assert rows.to_pylist() == list(DOCUMENTS.values())
    assert rows.schema.field("staff").type.value_type.field("edge").type.names == ["id", "role"]


def test_export_ddl_and_explain_know_documents(crm):
    assert exported(crm.path, ADULTS) == DOCUMENTS
    ddl = omnifeed("ddl", "--for", "flink", crm.path, settings=ADULTS).stdout
    assert "`staff` ARRAY<ROW<`id` STRING, `name` STRING, `edge` ROW<`id` STRING, `role` STRING>>>" in ddl
    assert "a document for each Company" in omnifeed("explain", crm.path, "company", settings=ADULTS).stdout
    (plan,) = omnifeed("explain", crm.path, "company", "--json", settings=ADULTS).lines
    assert plan["paths"][2] == {
        "input": "staff.n1:Person",
        "joins": [{"input": "staff.e0:WorksAt", "strict": False}],
        "dropped_at_install": True,
    }


def test_every_type_of_property_can_be_shown_ordered_and_aggregated(recorded):
    graph, path = recorded("types").graph, {"path": ["~Bare"]}
    events = omnifeed("changes", graph, "--start", "beginning", settings={"select.types": ["Bare"]}).lines
    at = ["--at", events[0]["source"]["commit_id"]]
    ordered = ["s", "b", "i32", "u64", "f32", "d", "dt", "e"]
    include = {"all": path | {"order_by": ordered}, "total": path | {"aggregate": "SUM( f32 )"}}
    include |= {f"max_{name}": path | {"aggregate": f"max({name})"} for name in ordered}
    views = {"v": {"root": "ByInt", "include": include, "properties": ["Every.*"]}, "own": {"root": "Every"}}
    every = {
        line["data"]["id"]: line["data"]
        for line in omnifeed("export", graph, *at).lines
        if line.get("type") == "Every"
    }
    items = [
        item for document in exported(graph, {"views": views}, "v", *at).values() for item in document["all"]
    ]
    assert items and all(item == every[item["id"]] | {"edge": item["edge"]} for item in items)
    own = exported(graph, {"views": views}, "own", *at)
    assert own == {id: {name: row[name] for name in row if name != "v"} for id, row in every.items()}


def test_blobs_in_a_list_follow_the_blobs_setting(recorded):
    view = {"root": "Doc", "properties": ["Cites.proof"], "include": {"cites": {"path": ["Cites"]}}}
    settings = {"views": {"v": view}, "blobs": "reference", "start": "beginning"}
    events = omnifeed("changes", recorded("blobs").graph, "--view", "v", settings=settings).lines
    proofs = [item["edge"]["proof"] for e in events for item in (e["after"] or {}).get("cites", ())]
    assert any(proofs) and all("sha256:" in json.dumps(proof) for proof in proofs if proof)


def test_a_property_whose_name_is_taken_gets_an_underscore(tmp_path):
    text = pa.string()
    graph = GraphWriter(tmp_path / "g.omni", {"N": {"edge": text, "edge_": text}}, {"E": ("N", "N", {})})
    graph.commit(
        append={"N": [{"id": "n", "edge": "a", "edge_": "b"}], "E": [{"id": "e", "src": "n", "dst": "n"}]}
    )
    found = exported(graph.path, {"views": {"v": {"root": "N", "include": {"next": {"path": "E"}}}}}, "v")
    item = {"id": "n", "edge_": "a", "edge__": "b", "edge": {"id": "e"}}
    assert found == {"n": {"id": "n", "edge": "a", "edge_": "b", "next": [item]}}


def test_masks_and_exclusions_apply_at_every_depth_and_a_masked_change_is_none(crm):
    select = {"select.mask": ["Person.name"], "select.hash": ["Company.name"], "select.hash_key": "k" * 32}
    select |= {"select.exclude_properties": ["WorksAt.role"], "select.types": ["company"]}
    connector = InMemory(crm.path, company(staff=STAFF) | select)
    connector.run()
    crm.commit(upsert={"Person": [{"id": "ada", "name": "Lovelace", "age": 36}]})
    connector.run()
    acme, *others = [event["after"] for event in connector.published.events()]
    assert acme["staff"] == [{"id": "ada", "name": "****", "edge": {"id": "w-ada"}}]
    assert (len(acme["name"]), len(others)) == (64, 2)


def test_the_filter_of_a_type_applies_to_roots_and_items(crm):
    where = {"select.where": {"Person": "age > 20", "Company": "name != 'Idle'"}}
    found = exported(crm.path, company(headcount=HEADCOUNT) | where)
    assert {id: document["headcount"] for id, document in found.items()} == {"acme": 1, "zeta": 0}


@pytest.mark.parametrize("rule", ["mask", "hash", "exclude_properties"])
@pytest.mark.parametrize(
    "use", [{"order_by": "age"}, {"aggregate": "max(age)"}, {"where": "age > 20"}], ids=str
)
def test_an_include_may_not_read_a_hidden_property_even_if_it_did_before(crm, rule, use):
    settings, hiding = (
        company(staff=STAFF | use),
        {f"select.{rule}": ["Person.age"], "select.hash_key": "k" * 32},
    )
    assert (
        "reads age, which `select` hides"
        in omnifeed("changes", crm.path, settings=settings | hiding, status=2).messages
    )
    connector = InMemory(crm.path, settings)
    connector.run()
    with pytest.raises(UsageError, match="reads age, which `select` hides"):
        connector.run(hiding)


def test_a_new_mask_applies_to_the_rest_of_a_commit_that_was_cut_short(crm):
    connector = InMemory(crm.path, company(staff=STAFF) | {"kafka.max_transaction_events": 1})
    connector.run()
    crm.commit(upsert={"Person": [{"id": id, "name": "secret"} for id in ("ada", "bo")]})
    for _ in connector.steps():
        if sent := len(connector.published.events("view.company")) - 3:
            break
    connector.run({"select.mask": ["Person.name"]})
    later = connector.published.events("view.company")[3 + sent :]
    assert sent == 1 and [event["op"] for event in later][-3:] == ["r", "r", "r"]
    assert "secret" not in json.dumps(later) and "Bo" not in json.dumps(later)


def test_a_delete_does_not_repeat_the_items_that_were_hidden_since(crm):
    connector = InMemory(crm.path, company(staff=STAFF) | {"select.types": ["company"]})
    connector.run()
    connector.run(
        {"select.exclude_properties": ["Person.name"], "select.where": {"company": "name = 'Idle'"}}
    )
    deletes = [event for event in connector.published.events() if event["op"] == "d"]
    assert [event["before"]["id"] for event in deletes] == ["acme", "zeta"]
    assert "Ada" not in json.dumps(deletes)


def test_a_changed_include_publishes_the_view_again(crm, kafka, name):
    connector = Connector(crm.path, kafka.brokers, name)
    for where, wanted in (("age > 20", [1, 0, 0]), ("Age < 20 AND role = 'intern'", [0, 0, 1])):
        connector.settings |= company(n=HEADCOUNT | {"where": where})
        connector.once()
        documents = Published(connector).check().replay("view.company")
        assert [documents[id]["n"] for id in sorted(documents)] == wanted
    connector("verify")


@pytest.mark.parametrize("policy", ["auto", "announce"])
@pytest.mark.slow
def test_a_document_follows_renames_and_schema_changes(recorded, kafka, name, policy):
    schema, knows = recorded("schema"), {"path": ["Knows"]}

    def views(root, name):
        include = {
            "knows": knows | {"order_by": f"{name} desc"},
            "first": knows | {"aggregate": f"min({name})"},
        }
        include["named"] = knows | {"where": f"{name} != '' AND edge.id != ''", "aggregate": "count"}
        return {"views": {"v": {"root": root, "include": include}}}

    player = Player(schema.graph)
    connector = Connector(
        schema.graph, kafka.brokers, name, views("Person", "name") | {"on_schema_change": policy}
    )
    for version in (2, 6, 16, 20):
        player.play(until=version)
        connector.once()
        connector("verify")
    today = views("Human", "full_name")
    replayed = omnifeed("changes", schema.graph, "--view", "v", "--start", "beginning", settings=today).lines
    documents = Published(connector).check().replay("view.v")
    assert documents == {event["after"]["id"]: event["after"] for event in replayed}
    assert "Bee" in {document["first"] for document in documents.values()}
    assert any(event["after"]["named"] and "name" in event["after"] for event in replayed)


def test_it_stops_at_the_commit_that_drops_a_property_which_an_include_reads(recorded, kafka, name):
    schema, oldest = recorded("schema"), {"path": ["Knows"], "aggregate": "max(age)"}
    player = Player(schema.graph)
    connector = Connector(
        schema.graph, kafka.brokers, name, {"views": {"v": {"root": "Person", "include": {"n": oldest}}}}
    )
    player.play(until=2)
    connector.once()
    player.play(until=8)
    assert "views.v.include.n loses its property age" in connector.once(status=3).messages
    oldest["aggregate"] = "count"
    connector.once()
    connector("verify")


@pytest.mark.parametrize("policy", ["resnapshot", "diff"])
def test_a_document_follows_the_gap_policy(recorded, kafka, name, policy):
    cleanup, views = recorded("cleanup"), {"views": {"v": COMPANY.settings}, "select.types": ["v"]}
    views["select.where"] = {"v": "headcount < 100"}
    connector = Connector(cleanup.folder / "early.omni", kafka.brokers, name, views)
    connector.once()
    connector.source = cleanup.graph
    connector.once(status=3)
    connector.once(settings={"on_gap": policy})
    state = {"Knows": {}} | {type: rows for (_, type), rows in cleanup.state().items()}
    assert Published(connector).check().replay("view.v") == COMPANY.documents(state)


def test_a_document_that_is_too_large_follows_the_policies_and_suggests_a_limit(crm):
    jobs = [{"id": f"w{n}", "src": "ada", "dst": "acme", "role": "x" * 100} for n in range(100)]
    crm.commit(append={"WorksAt": jobs})
    connector = InMemory(crm.path, company(staff=STAFF, headcount=HEADCOUNT) | {"select.types": ["company"]})
    connector.max_bytes = 5000
    with pytest.raises(Halt, match=r"`limit` in views\.company\.include\.staff"):
        connector.copy().run()
    omitting, skipping = connector.copy(), connector.copy()
    omitting.run({"on_oversized": "omit"})
    assert omitting.published.replay("view.company")["acme"] == {
        "id": "acme",
        "name": "Acme",
        "staff": None,
        "headcount": 101,
    }
    skipping.run({"on_bad_row": "dead_letter"})
    assert list(skipping.published.replay("view.company")) == ["idle", "zeta"]
    assert [letter["key"] for letter in skipping.published.values("dead-letter")] == [{"id": "acme"}]


def test_a_sum_beyond_64_bits_stops_with_advice(crm):
    crm.commit(
        upsert={
            "Person": [{"id": "ada", "age": 2**63 - 1}],
            "WorksAt": [{"id": "w", "src": "ada", "dst": "acme"}],
        }
    )
    settings = company(years=STAFF | {"aggregate": "sum(age)"})
    assert (
        "Use avg and count"
        in omnifeed("export", crm.path, "--view", "company", settings=settings, status=3).messages
    )


def included(**settings):
    return {"root": "Company", "include": {"x": STAFF | settings}}


@pytest.mark.parametrize(
    ("view", "words"),
    [
        ({"root": "WorksAt"}, "no node type. Choose from: Company, Person"),
        ({}, "give either a `path`"),
        ({"root": "Company", "path": ["WorksAt"]}, "give either a `path`"),
        ({"path": ["WorksAt"], "include": {"x": STAFF}}, "`include` is for documents"),
        ({"root": "Company", "include": {"id": STAFF}}, "'id' cannot name a field"),
        ({"root": "Company", "include": {"name": STAFF}}, "shows Company.name under that name"),
        (included(path=["WorksAt"]), "Write ~WorksAt to walk it the other way"),
        (included(path=["Knows"]), "The edges that fit Company are: ~WorksAt."),
        (included(path=["~WorksAt", "Likes"]), "The edges that fit Person are: Knows, WorksAt, ~Knows."),
        (included(path=["~WorksAt", "Knows", "Knows", "Knows"]), "at most 3"),
        (included(limit=0), "views.v.include.x.limit"),
        (included(oder_by="name"), "Did you mean views.v.include.x.order_by"),
        (included(order_by="nmae"), "Choose from: id, age, city, handle, name, edge.id, edge.role"),
        (included(order_by="name sideways"), "an optional `desc`"),
        (included(aggregate="median(age)"), "write count, or sum"),
        (included(aggregate="sum(name)"), "Only numbers have a sum"),
        (included(where="agee > 1"), "Its items have: id, age"),
        (included(where="edge IS NULL"), "No field named edge. Its items"),
        (included(where="edge.rol = 'a'"), "Its items have: id, age"),
        (included(where="\"name\" = 'Ada'"), 'Lance reads "name" as text'),
        (included(where="age > random()"), "changes by itself"),
    ],
)
@pytest.mark.slow
def test_a_wrong_definition_is_refused_at_the_start(recorded, view, words):
    result = omnifeed("changes", recorded("basics").graph, settings={"views": {"v": view}}, status=2)
    assert words in result.messages
    assert result.stdout == ""


def test_a_filter_that_no_neighbour_passes_leaves_every_document_empty(crm):
    settings = company(staff=STAFF, oldest=STAFF | {"aggregate": "max(age)"}) | {
        "select.where": {"Person": "age < 0"}
    }
    assert [(each["staff"], each["oldest"]) for each in exported(crm.path, settings).values()] == [
        ([], None)
    ] * 3


def test_a_root_that_is_added_dropped_and_made_again_has_the_documents_of_its_name(recorded, kafka, name):
    schema = recorded("schema")
    player, settings = Player(schema.graph), {"views": {"v": {"root": "Tag"}}, "start": "beginning"}
    player.play(until=14)
    connector = Connector(schema.graph, kafka.brokers, name, settings)
    for version in (14, 17, 19):
        player.play(until=version)
        connector.once()
        published = Published(connector).check()
        assert published.replay("view.v") == published.state().get(("node", "Tag"), {})
    assert published.replay("view.v")


def test_a_snapshot_beside_commits_sends_the_documents_that_match(crm, kafka, name):
    connector = Connector(crm.path, kafka.brokers, name, ADULTS | {"kafka.partition_by": {"company": ["id"]}})
    connector.once()
    connector("resnapshot", "company", "--where", "headcount = 0")
    connector.once()
    again = Published(connector).events("view.company")[len(DOCUMENTS) :]
    assert [(event["source"]["snapshot"], event["after"]) for event in again] == [
        ("incremental", DOCUMENTS["idle"])
    ]
