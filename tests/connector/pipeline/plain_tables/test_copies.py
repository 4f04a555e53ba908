"""A table that is renamed, copied or cloned keeps its rules, or is held until the settings say what it is."""

import shutil

import lance
import pyarrow as pa
import pytest

from omnifeed.store import Halt
from tests.support.cli import omnifeed
from tests.support.hidden import (
    ADDRESS,
    MASK,
    PERSON,
    RULES,
    clean_up,
    compact,
    every_rule,
    following,
    halt_of,
    rename,
    row,
)
from tests.support.subscriber import KEYED, Replica
from tests.support.tables import write


@pytest.fixture
def path(tmp_path):
    write(tmp_path / "t.lance", PERSON)
    return tmp_path / "t.lance"


def move(path, to):
    shutil.move(path, to)


def clone(path, to):
    lance.dataset(path).shallow_clone(str(to), lance.dataset(path).version)


@every_rule
@pytest.mark.parametrize("name", ["a", "z"])
@pytest.mark.parametrize("how", [move, shutil.copytree, clone], ids=["renamed", "copied", "cloned"])
def test_a_table_keeps_its_rules_under_another_name(path, rules, how, name):
    connector = following(path, rules)
    rename(path, ("email", "contact"))
    how(path, path.with_stem(name))
    connector.run()
    write(path.with_stem(name), {"id": [2], "contact": [ADDRESS], "name": ["Bo"]})
    connector.run()
    move(path.with_stem(name), path.with_stem(f"{name}2"))
    connector.run()
    assert row(connector, f"{name}2")["name"] == "Ada"


@pytest.mark.parametrize("moves_on", [False, True])
@pytest.mark.parametrize("name", ["a", "z"])
@pytest.mark.parametrize("how", [shutil.copytree, clone], ids=["copied", "cloned"])
def test_a_copy_of_a_version_that_was_never_judged_is_held_too(path, how, name, moves_on):
    """The glob applies to both tables alike, so only the original's evidence can show that something moved."""
    connector = following(path, {"select.mask": ["*.email"]})
    moved = pa.table({"id": [1], "name": [ADDRESS]})
    lance.write_dataset(moved, path, mode="overwrite")
    how(path, path.with_stem(name))
    if moves_on:
        lance.write_dataset(moved, path, mode="overwrite")
    list(connector.steps(hold_partitions=True))
    assert connector.pipeline.state.held.keys() == {"t", name}
    assert ADDRESS not in str(connector.topics)


def test_a_copy_keeps_the_rules_in_every_command(path):
    shutil.copytree(path, path.with_stem("a"))
    settings = {"source.key": ["id"], **MASK}
    for command in (["changes"], ["export"], ["get", "a", 1]):
        printed = omnifeed(command[0], path.parent, *command[1:], settings=settings).stdout
        assert "Ada" in printed and ADDRESS not in printed
    replica = Replica(path.parent, KEYED | {"select": {"mask": ["t.email"]}})
    replica.pull()
    assert replica.types["a"][1,] == {"id": 1, "email": "****", "name": "Ada"}


def test_a_copy_keeps_its_filter(path):
    write(path, {"id": [2], "email": ["x"], "name": ["Bo"]})
    connector = following(path, {"select.where": {"t": "id = 2"}})
    shutil.copytree(path, path.with_stem("a"))
    connector.run()
    assert connector.published.replay("table.a").keys() == {2}


def test_a_copy_that_takes_the_place_of_a_public_table_keeps_its_rules(path):
    write(path.with_stem("a"), {"id": [1], "v": ["public"]})
    connector = following(path)
    shutil.rmtree(path.with_stem("a"))
    shutil.copytree(path, path.with_stem("a"))
    connector.run()
    assert row(connector, "a") == {"id": 1, "email": "****", "name": "Ada"}


@pytest.mark.parametrize("gone", [False, True])
def test_a_later_table_with_a_column_named_like_a_hidden_one_is_held_until_it_is_named(path, gone):
    connector = following(path)
    if gone:
        lance.dataset(path).drop_columns(["email"])
        connector.run()
    write(path.with_stem("unlike"), {"id": [1], "name": ["Bo"]})
    connector.run()
    write(path.with_stem("z"), {"id": [1], "Email": [ADDRESS]})
    assert '`select.types: ["*", "z"]`' in halt_of(connector)
    public = connector.copy()
    public.run({"select.types": ["*", "z"]})
    assert public.published.replay("table.z")[1]["Email"] == ADDRESS
    connector.run({"select.mask": ["t.email", "z.Email"]})
    assert (row(connector, "z"), row(connector, "unlike")) == (
        {"id": 1, "Email": "****"},
        {"id": 1, "name": "Bo"},
    )


@pytest.mark.parametrize("cleaned", [False, True])
def test_an_excluded_table_is_held_under_another_name(path, cleaned):
    write(path.with_stem("other"), {"id": [1]})
    connector = following(path, {"select.exclude_types": ["t"]})
    if cleaned:
        compact(path)
        clean_up(path)
    move(path, path.with_stem("a"))
    with pytest.raises(Halt, match=r"add a to select\.exclude_types"):
        connector.run()
    connector.run({"select.exclude_types": ["t", "a"]})
    assert connector.published.data.keys() == {"table.other"}


def copy_of(path, name="u"):
    shutil.copytree(path, path.with_stem(name))
    return path.with_stem(name)


def optimize(path):
    compact(path)
    clean_up(path)


@pytest.mark.parametrize(
    ("rules", "edited", "answer"),
    [
        (MASK, {"select.mask": [], "select.exclude_properties": ["t.email"]}, {"select.mask": ["u.email"]}),
        (RULES[2], {"select.properties": ["t.id"]}, {"select.properties": ["t.id", "u.name"]}),
    ],
    ids=["mask", "properties"],
)
def test_a_copy_is_held_when_the_rule_that_it_has_from_its_original_is_edited(path, rules, edited, answer):
    connector = following(path, rules)
    copy_of(path)
    connector.run()
    assert "that rule has gone" in halt_of(connector, edited)
    connector.run(edited | answer)
    assert row(connector, "u")["name"] == "Ada"


def test_a_later_table_is_held_until_each_of_its_like_named_columns_has_a_rule(path):
    connector = following(path, {"select.mask": ["t.name", "t.email"]})
    write(path.with_stem("u"), PERSON)
    assert "add u.email, u.name to select.mask" in halt_of(connector)
    assert "add u.email to" in halt_of(connector, {"select.mask": ["t.name", "t.email", "u.name"]})


def rotate(path):
    optimize(path)
    move(path, path.with_stem("z"))
    write(path, PERSON | {"email": ["new"]})


def made_again_and_renamed(path, connector):
    shutil.rmtree(path)
    write(path, PERSON | {"more": [1]})
    connector.run()
    move(path, path.with_stem("z"))


@pytest.mark.parametrize(
    "step",
    [
        lambda path, _: rotate(path),
        lambda path, _: (compact(path), copy_of(path, "z")),
        lambda path, _: (optimize(path), copy_of(path, "z")),
        made_again_and_renamed,
    ],
    ids=["rotated", "compacted and copied", "optimized and copied", "made again"],
)
def test_an_excluded_table_is_known_after_it_has_changed(path, step):
    write(path.with_stem("other"), {"id": [1]})
    connector = following(path, {"select.exclude_types": ["t*"]})
    step(path, connector)
    with pytest.raises(Halt, match=r"add z to select\.exclude_types"):
        connector.run()
    assert connector.published.data.keys() == {"table.other"}


def test_a_new_table_with_the_columns_of_an_excluded_one_is_published(path):
    connector = following(path, {"select.exclude_types": ["t"]})
    write(path.with_stem("u"), PERSON | {"email": ["public"]})
    connector.run()
    assert row(connector, "u")["email"] == "public"


@pytest.mark.parametrize("rules", [MASK, {"select.where": {"t": "id > 1"}}], ids=["mask", "where"])
def test_a_restricted_table_that_was_optimized_and_rotated_is_held(path, rules):
    connector = following(path, rules)
    if rules is MASK:
        rename(path, ("email", "contact"))
    rotate(path)
    with pytest.raises(Halt, match="The table z"):
        connector.run()
    assert "table.z" not in connector.published.data


@pytest.mark.parametrize("how", [shutil.copytree, clone], ids=["copied", "cloned"])
def test_a_table_without_its_first_versions_is_held_although_its_original_stays(path, how):
    """Nothing but the missing versions ties the two: no file, and no name of a column."""
    connector = following(path)
    how(path, path.with_stem("z"))
    rename(path.with_stem("z"), ("email", "contact"))
    optimize(path.with_stem("z"))
    assert "z came without its first versions" in halt_of(connector)
    connector.run({"select.mask": ["t.email", "z.contact"]})
    assert ADDRESS not in str(connector.topics)
    assert connector.published.replay("table.z")[1] == {"id": 1, "contact": "****", "name": "Ada"}


@pytest.mark.parametrize("how", [shutil.copytree, clone], ids=["copied", "cloned"])
def test_a_copy_of_a_public_table_is_published_without_its_first_versions(path, how):
    public = path.with_stem("p")
    write(public, {"id": [1], "v": ["public"]})
    optimize(public)
    connector = following(path)
    how(public, path.with_stem("z"))
    connector.run()
    assert connector.published.replay("table.z")[1] == {"id": 1, "v": "public"}


@pytest.mark.parametrize("how", [shutil.copytree, clone], ids=["copied", "cloned"])
@pytest.mark.parametrize("rule", ["t.email", "t*.email"])
def test_a_copy_that_is_there_at_the_first_run_keeps_the_rules_after_the_original_is_compacted(
    path, how, rule
):
    write(path, PERSON | {"id": [2]})
    how(path, path.with_stem("a"))
    compact(path)
    assert row(following(path, {"select.mask": [rule]}), "a")["email"] == "****"


def test_a_table_that_is_renamed_into_the_selection_keeps_its_rules(path):
    write(path.with_stem("p"), {"id": [1]})
    connector = following(path, MASK | {"select.types": ["p*"]})
    move(path, path.with_stem("pt"))
    connector.run()
    assert row(connector, "pt")["email"] == "****"
