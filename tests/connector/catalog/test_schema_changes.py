"""The recorded graph whose schema changes ten times, under each policy."""

import pytest

from tests.support.cli import Connector, omnifeed
from tests.support.graphs import Player
from tests.support.memory import InMemory
from tests.support.topics import Published

POLICIES = ["resnapshot", "auto", "announce"]


@pytest.fixture
def schema(recorded):
    return recorded("schema")


def commits(recording):
    """{what was done: the commit's id}, oldest first, with the repeated words numbered."""
    return {
        f"{step['step']}{' again' * (step['commit']['manifest_version'] == 19)}": step["commit"][
            "graph_commit_id"
        ]
        for step in recording.steps()
    }


def without_nulls(state):
    return {
        type: {id: {k: v for k, v in row.items() if v is not None} for id, row in rows.items()}
        for type, rows in state.items()
    }


def replayed(published, upto, *, apply_schemas):
    """The state that a consumer has once it has read the records of the commits `upto`."""
    schemas = [(record["seq"], 0, record) for record in published.values("schema")]
    events = [(e["source"]["seq"], topic, e) for topic in published.data for e in published.values(topic)]
    names, tables = {}, {}
    for _, topic, record in sorted(schemas + events, key=lambda item: (item[0], bool(item[1]))):
        if (record["source"] if topic else record)["commit_id"] not in upto:
            break
        if topic and record["after"]:
            tables[topic][record["after"]["id"]] = record["after"]
        elif topic:
            del tables[topic][record["before"]["id"]]
        else:
            topic = record["topic"].split(".", 1)[1]
            names[topic], rows = (record["kind"], record["type"]["name"]), tables.setdefault(topic, {})
            renamed = {rename["from"]: rename["to"] for rename in record["renamed"]}
            for id, row in rows.items() if apply_schemas else ():
                kept = {renamed.get(k, k): v for k, v in row.items() if k not in record["dropped"]}
                rows[id] = kept | dict.fromkeys(record["added"])
    return {names[topic]: rows for topic, rows in tables.items() if rows}


def assert_equals_every_export(published, recording, policy):
    seen = {recording.steps()[0]["commit"]["parent_commit_id"]}
    comparable = without_nulls if policy == "auto" else dict
    for what, commit in commits(recording).items():
        seen.add(commit)
        state = replayed(published, seen, apply_schemas=policy == "announce")
        assert comparable(state) == comparable(recording.state(commit)), what


def rows_published_again(published, recording):
    names = {commit: what for what, commit in commits(recording).items()}
    again = [event["source"] for event in published.events() if event["op"] == "r"]
    assert {source["reason"] for source in again} <= {"schema_change"}
    return list(dict.fromkeys((names[source["commit_id"]], source["table"]) for source in again))


@pytest.mark.parametrize("policy", POLICIES)
def test_after_every_commit_the_replayed_topics_equal_that_commits_export(schema, kafka, name, policy):
    connector = Connector(schema.graph, kafka.brokers, name, {"start": "beginning"})
    connector.once(settings={} if policy == "auto" else {"on_schema_change": policy})
    published = Published(connector).check()
    assert_equals_every_export(published, schema, policy)
    assert set(published.data) == {"node.Person", "node.Tag", "node.Team", "edge.Knows"}
    assert (
        rows_published_again(published, schema)
        == {
            "announce": [],
            "auto": [("rename a property", "Person"), ("drop a property", "Person")],
            "resnapshot": [
                ("add a property", "Person"),
                ("rename a property", "Person"),
                ("drop a property", "Person"),
                ("add the dropped name again, as another type", "Person"),
                ("rename a type", "Human"),
                ("add an edge property", "Knows"),
            ],
        }[policy]
    )
    connector("verify")


@pytest.mark.slow
def test_a_restart_after_every_step_changes_nothing(schema):
    settings = {"start": "beginning", "kafka.max_transaction_events": 2}
    steady, restarted = InMemory(schema.graph, settings), InMemory(schema.graph, settings)
    steady.run()
    while restarted.run(steps=1):
        pass
    assert_equals_every_export(restarted.published.check(), schema, "auto")

    def essence(published):
        events = [(e["op"], e["before"], e["after"], e["source"]) for e in published.events()]
        return events, [record | {"ts_ms": None} for record in published.values("schema")]

    assert essence(restarted.published) == essence(steady.published)


@pytest.mark.slow
def test_a_connector_that_keeps_up_sees_the_same_as_one_that_catches_up(schema):
    player, connector = Player(schema.graph), InMemory(schema.graph, {"on_schema_change": "resnapshot"})
    connector.run()
    while player.step():
        connector.run()
    assert_equals_every_export(connector.published.check(), schema, "resnapshot")


@pytest.mark.slow
def test_schema_records_say_what_changed_and_come_with_their_commit(schema):
    connector = InMemory(schema.graph, {"start": "beginning", "on_schema_change": "announce"})
    names, told = {commit: what for what, commit in commits(schema).items()}, []
    for step in connector.steps():
        records = connector.published.values("schema")[len(told) :]
        (offset,) = step.checkpoint.offsets.values()
        at = offset.open_commit or offset.commit
        assert {record["commit_id"] for record in records} <= {at.id}
        told += records
    assert sorted(record["type"]["name"] for record in told[:3]) == ["Knows", "Person", "Tag"]
    details = ("renamed_from", "added", "renamed", "dropped")
    assert [
        (names[r["commit_id"]], r["change"], r["type"]["name"], {key: r[key] for key in details if r[key]})
        for r in told[3:]
    ] == [
        ("add a property", "altered", "Person", {"added": ["email"]}),
        ("rename a property", "altered", "Person", {"renamed": [{"from": "name", "to": "full_name"}]}),
        ("drop a property", "altered", "Person", {"dropped": ["age"]}),
        ("add the dropped name again, as another type", "altered", "Person", {"added": ["age"]}),
        ("add a type", "created", "Team", {}),
        ("rename a type", "altered", "Human", {"renamed_from": "Person"}),
        ("drop a type that holds rows", "dropped", "Tag", {}),
        ("add a type under the dropped name", "created", "Tag", {}),
        ("add an edge property", "altered", "Knows", {"added": ["weight"]}),
    ]
    tags = [record for record in told if record["type"]["name"] == "Tag"]
    assert {record["topic"] for record in tags} == {"crm.node.Tag"}
    assert tags[0]["type"]["id"] == tags[1]["type"]["id"] != tags[2]["type"]["id"]


@pytest.mark.slow
def test_under_announce_only_a_dropped_type_gives_events_and_the_rest_are_the_engines(schema):
    changes = omnifeed("changes", schema.graph, "--format", "omnigraph", "--set", "on_schema_change=announce")
    drop = commits(schema)["drop a type that holds rows"]
    assert [c for c in changes.lines if c["cause"]["graph_commit_id"] != drop] == schema.changes()
    assert [(c["op"], c["before"]) for c in changes.lines if c["cause"]["graph_commit_id"] == drop] == [
        ("delete", {"properties": {"label": label}}) for label in "xy"
    ]


@pytest.mark.slow
def test_before_images_use_the_columns_of_their_own_version(schema):
    (a, *_) = [
        e
        for e in omnifeed("diff", schema.graph, commits(schema)["first load"], "main").lines
        if e["op"] == "u"
    ]
    assert a["before"] == schema.state(commits(schema)["first load"])["node", "Person"]["a"]
    assert a["after"] == schema.state()["node", "Human"]["a"]


@pytest.mark.real_kafka
def test_stop_halts_before_the_change_and_another_policy_goes_on(schema, kafka, name):
    ids, connector = commits(schema), Connector(schema.graph, kafka.brokers, name, {"start": "beginning"})
    result = connector.once(settings={"on_schema_change": "stop"}, status=3)
    assert f"at commit {ids['add a property']}: Person changed (email added)" in result.messages
    published = Published(connector).check()
    assert published.state() == schema.state(ids["first load"])
    assert published.checkpoint["lines"][""]["commit"]["id"] == ids["first load"]
    assert {record["change"] for record in published.values("schema")} == {"created"}
    connector.once()
    assert_equals_every_export(Published(connector).check(), schema, "auto")


@pytest.mark.parametrize(
    ("what", "said"),
    [
        ("rename a property", "Person changed (name renamed to full_name)"),
        ("drop a property", "Person changed (age dropped)"),
        ("add a type", "Team is new"),
        ("rename a type", "Person was renamed to Human"),
        ("drop a type that holds rows", "Tag was dropped"),
    ],
)
@pytest.mark.slow
def test_stop_names_every_kind_of_change(schema, what, said):
    (commit,) = [step["commit"] for step in schema.steps() if step["step"] == what]
    settings = {"start": f"after:{commit['parent_commit_id']}", "on_schema_change": "stop"}
    result = omnifeed("changes", schema.graph, settings=settings, status=3)
    assert f"at commit {commit['graph_commit_id']}: {said}." in result.messages
    assert not result.lines


def test_stop_ignores_changes_to_what_is_not_published(schema):
    settings = {
        "on_schema_change": "stop",
        "select.types": ["Knows"],
        "select.exclude_properties": ["*.weight"],
    }
    assert [e["op"] for e in omnifeed("changes", schema.graph, settings=settings).lines] == ["c", "d"]
