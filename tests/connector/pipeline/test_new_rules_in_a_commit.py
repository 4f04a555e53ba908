"""A new rule hides what is left of a half-published commit too, whatever its columns were called then."""

import lance
import pyarrow as pa
import pytest

from tests.support.memory import InMemory
from tests.support.tables import write

ROWS = range(1, 7)


def rows(ids, secret="ssn"):
    return {"id": list(ids), secret: ["secret"] * len(ids), "name": ["public"] * len(ids)}


def half_published(source, path, topic, secret="ssn"):
    write(path, rows([0], secret))
    memory = InMemory(source, {"source.key": ["id"], "kafka.max_transaction_events": 2})
    memory.run()
    write(path, rows(ROWS, secret))
    for _ in memory.steps():
        if len(memory.topics[topic]) > 1:
            break
    assert len(memory.topics[topic]) == 3
    return memory


def rename(path, *pairs):
    for old, new in pairs:
        lance.dataset(path).alter_columns({"path": old, "name": new})


TRADE = [("ssn", "x"), ("name", "ssn"), ("x", "name")]


@pytest.mark.parametrize(
    ("renames", "rules"),
    [
        ([], {"select.mask": ["users.ssn"]}),
        ([], {"select.exclude_properties": ["users.ssn"]}),
        ([], {"select.properties": ["users.name"]}),
        ([("ssn", "tax")], {"select.mask": ["users.tax"]}),
        ([("ssn", "tax")], {"select.hash": ["users.tax"], "select.hash_key": "k" * 32}),
        ([("ssn", "tax")], {"select.exclude_properties": ["users.tax"]}),
        (TRADE, {"select.properties": ["users.ssn"]}),
    ],
    ids=str,
)
@pytest.mark.parametrize("source", ["users.lance", "*.lance"])
def test_the_rest_obeys_a_rule_that_is_written_with_the_names_at_the_head(tmp_path, source, renames, rules):
    path = tmp_path / "users.lance"
    topic = "crm.users.table.users" if "*" in source else "crm.table.users"
    memory = half_published(tmp_path / source, path, topic)
    rename(path, *renames)
    memory.run(rules)
    rest = [record.value for record in memory.topics[topic][3:]]
    assert all(b'"public"' in value and b'"secret"' not in value for value in rest)
    events = memory.published.events(topic.removeprefix("crm."))
    assert [event["after"]["id"] for event in events if event["op"] == "c"] == list(ROWS)


def test_a_source_that_lacks_the_hidden_column_is_held_before_the_rest(tmp_path):
    write(tmp_path / "a/users.lance", rows([0]))
    path, topic = tmp_path / "b/users.lance", "crm.b.table.users"
    memory = half_published(tmp_path / "*", path, topic, secret="tax")
    mask = {"select.mask": ["users.ssn"]}
    list(memory.steps(mask, hold_partitions=True))
    (hold,) = memory.pipeline.state.held.values()
    assert "In the source b" in str(hold.error) and len(memory.topics[topic]) == 3

    rename(path, ("tax", "ssn"))  # As the error advises.
    memory.run(mask)
    assert not any(b'"secret"' in record.value for record in memory.topics[topic][3:])
    assert memory.published.replay("b.table.users").keys() == {0, *ROWS}


def test_a_new_hash_key_does_not_bind_a_new_allow_list_to_the_old_names(tmp_path):
    path, topic = tmp_path / "users.lance", "crm.table.users"
    memory = half_published(tmp_path, path, topic)
    rename(path, *TRADE)
    list(memory.steps({"select.properties": ["users.ssn"], "select.hash_key": "k" * 32}, take_turns=True))
    assert not any(b'"secret"' in record.value for record in memory.topics[topic][3:])
    assert memory.published.replay("table.users")[6] == {"id": 6, "ssn": "public"}


@pytest.mark.parametrize("is_half_published", [False, True])
@pytest.mark.parametrize(
    "rules",
    [{"select.mask": ["users.tax"]}, {"select.hash": ["users.tax"], "select.hash_key": "k" * 32}],
    ids=["mask", "hash"],
)
def test_a_branch_obeys_a_rule_that_has_mains_new_name(tmp_path, rules, is_half_published):
    path, topic = tmp_path / "users.lance", "crm.branch.table.users"
    write(path, rows([0]))
    memory = InMemory(
        path, {"source.key": ["id"], "source.branches": ["*"], "kafka.max_transaction_events": 2}
    )
    memory.run()
    dev = lance.write_dataset(pa.table(rows(ROWS)), lance.dataset(path).create_branch("dev"), mode="append")
    for _ in memory.steps():
        if is_half_published and memory.topics.get(topic):
            break
    published = len(memory.topics[topic])
    assert published == (2 if is_half_published else 6)
    rename(path, ("ssn", "tax"))
    memory.run(rules)
    lance.write_dataset(pa.table(rows([7])), dev, mode="append")
    memory.run(rules)
    assert len(memory.topics[topic]) == 7
    assert not any(b'"secret"' in record.value for record in memory.topics[topic][published:])


@pytest.mark.slow
def test_a_graphs_commit_obeys_a_rule_whose_type_and_property_were_both_renamed_since(recorded):
    memory = inside_a_commit_of_people(recorded)
    (offset,) = memory.committed.offsets.values()
    assert offset.open_commit
    memory.run({"select.mask": ["Human.full_name"]})
    rest = [event["after"] for event in memory.published.events("node.Person")[1:] if event["after"]]
    assert {row.get("name") or row["full_name"] for row in rest} == {"****"}


@pytest.mark.parametrize("rules", [{"select.exclude_types": ["users"]}, {"select.types": ["other"]}], ids=str)
def test_a_table_that_leaves_the_selection_gets_none_of_the_rest(tmp_path, rules):
    write(tmp_path / "other.lance", {"id": [1]})
    topic = "crm.table.users"
    memory = half_published(tmp_path, tmp_path / "users.lance", topic)
    memory.run(rules)
    assert len(memory.topics[topic]) == 3
    assert memory.published.values("transaction")[-1]["status"] == "END"

    memory.run()
    assert memory.published.replay("table.users").keys() == {0, *ROWS}


def inside_a_commit_of_people(recorded):
    settings = {"start": "beginning", "kafka.max_transaction_events": 1, "on_schema_change": "announce"}
    memory = InMemory(recorded("schema").graph, settings)
    for _ in memory.steps():
        if memory.topics.get("crm.node.Person"):
            break
    return memory


@pytest.mark.slow
def test_a_type_that_is_excluded_by_its_later_name_gets_none_of_the_rest(recorded):
    memory = inside_a_commit_of_people(recorded)
    memory.run({"select.exclude_types": ["Human"]})
    assert len(memory.topics["crm.node.Person"]) == 1


@pytest.mark.slow
def test_a_type_that_is_selected_by_its_later_name_gets_all_of_the_rest(recorded):
    memory = inside_a_commit_of_people(recorded)
    undisturbed = memory.copy()
    undisturbed.run()
    memory.run({"select.types": ["Human"]})
    found, wanted = (
        [(event["op"], event["after"]) for event in each.published.events("node.Person")]
        for each in (memory, undisturbed)
    )
    assert found == wanted and len(found) > 1
