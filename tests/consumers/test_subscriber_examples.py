"""The examples that use `subscribe`, each killed at random points while its source changes."""

import json
import random
import runpy
import signal
import subprocess
import sys
from datetime import timedelta

import duckdb
import lance
import lancedb
import pyarrow as pa
import pytest

from tests.support.subscriber import KEYED, comparable, tables_in
from tests.support.tables import merge, write
from tests.support.tools import ROOT

pytestmark = pytest.mark.slow

# Runs an example's function, and kills the process just before some line of the example is run for the n-th time.
# Forking spares each life the imports. It is safe, since the parent has opened no table and so has no threads.
LIVES = """
import os, runpy, signal, sys
path = sys.argv[1]
globals().update(runpy.run_path(path))

def trace(frame, event, _):
    global lines
    if frame.f_code.co_filename != path:
        return None
    lines -= event == "line"
    if lines == 0:
        os.kill(os.getpid(), signal.SIGKILL)
    return trace

for order in sys.stdin:
    lines = int(order)
    if (child := os.fork()) == 0:
        sys.settrace(trace)
        exec(sys.argv[2])
        os._exit(0)
    print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
"""


def survive(example, call, docs, most_lines):
    """Changes `docs` between lives, and lets the last life finish. Returns the changes, and how many changed a text."""
    rng, rows, changes, texts, ends = random.Random(0), {}, 0, 0, []
    command = [sys.executable, "-W", "ignore", "-c", LIVES, ROOT / "examples" / example, call]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as lives:
        for life in range(9):
            new = {id: (rng.choice("ab"), life) for id in rng.sample(range(8), 5)}
            columns = {"id": list(new), "text": [text for text, _ in new.values()], "n": [life] * len(new)}
            (merge if life else write)(docs, columns)
            texts += sum(id not in rows or rows[id][0] != text for id, (text, _) in new.items())
            rows, changes = rows | new, changes + len(new)
            if life % 2:
                gone = rng.choice(sorted(rows))
                lance.dataset(docs).delete(f"id = {gone}")
                del rows[gone]
                changes += 1
            print(rng.randint(most_lines // 4, most_lines) if life < 8 else -1, file=lives.stdin, flush=True)
            ends.append(int(lives.stdout.readline()))
    assert ends[-1] == 0 and set(ends) == {0, -signal.SIGKILL} and ends.count(-signal.SIGKILL) >= 4
    return changes, texts


def mirrored(database):
    with duckdb.connect(database) as db:
        names = [name for (name,) in db.execute("SHOW TABLES").fetchall() if name != "_omnifeed"]
        tables = {name: comparable(db.table(name).to_arrow_table().to_pylist()) for name in names}
        return tables, db.execute("SELECT changes FROM _omnifeed").fetchone()[0]


def test_the_duckdb_mirror_applies_each_change_once(tmp_path):
    db, database = tmp_path / "db", str(tmp_path / "mirror.duckdb")
    settings = KEYED | {"start": "beginning", "kafka": {"max_transaction_events": 3}}
    call = f"mirror({str(db)!r}, {database!r}, {settings}, follow=False)"
    changes, _ = survive("mirror_to_duckdb.py", call, db / "docs.lance", 80)
    assert mirrored(database) == (tables_in(db), changes)


def test_the_duckdb_mirror_follows_schema_changes_and_gaps(tmp_path):
    mirror, docs = (
        runpy.run_path(str(ROOT / "examples/mirror_to_duckdb.py"))["mirror"],
        tmp_path / "db/docs.lance",
    )
    write(docs, {"id": [1, 2, 3], 'a "text"': ["a", "b", "c"]})
    for change in (
        lambda table: table.add_columns({"twice": "id * 2"}),
        lambda table: table.drop_columns(['a "text"']),
        lambda table: (
            table.delete("id = 1"),
            table.delete("id = 2"),
            table.cleanup_old_versions(timedelta(0)),
        ),
    ):
        mirror(str(docs.parent), str(tmp_path / "m.duckdb"), KEYED | {"on_gap": "resnapshot"}, follow=False)
        assert mirrored(tmp_path / "m.duckdb")[0] == tables_in(docs.parent)
        change(lance.dataset(docs))
    mirror(str(docs.parent), str(tmp_path / "m.duckdb"), KEYED | {"on_gap": "resnapshot"}, follow=False)
    assert mirrored(tmp_path / "m.duckdb")[0] == {"docs": comparable([{"id": 3, "twice": 6}])}


def test_reembedding_ends_with_every_vector_and_embeds_only_changed_text(tmp_path):
    docs, log, example = (
        tmp_path / "docs.lance",
        tmp_path / "embedded",
        runpy.run_path(str(ROOT / "examples/reembed.py")),
    )
    vectors = lancedb.connect(tmp_path / "search").create_table("vectors", schema=example["schema"](1))
    call = f"""
import json, lancedb
def embed(texts):
    print(json.dumps(texts), file=open({str(log)!r}, "a"), flush=True)
    return [[ord(text)] for text in texts]
vectors = lancedb.connect({str(tmp_path / "search")!r}).open_table("vectors")
reembed({str(docs)!r}, vectors, embed, state={str(tmp_path / "state")!r}, follow=False)
"""
    changes, texts = survive("reembed.py", call, docs, 64)
    vectors.checkout_latest()
    rows = lance.dataset(docs).to_table().to_pylist()
    assert comparable(vectors.to_arrow().to_pylist()) == comparable(
        {"id": row["id"], "text": row["text"], "vector": [float(ord(row["text"]))]} for row in rows
    )
    assert texts <= sum(len(json.loads(line)) for line in log.read_text().splitlines()) < changes

    embedded = []
    merge(docs, {"id": [rows[0]["id"], rows[1]["id"]], "text": [rows[0]["text"], "z"], "n": [99, 99]})
    example["reembed"](
        docs, vectors, lambda texts: embedded.extend(texts) or [[0]], state=tmp_path / "state", follow=False
    )
    assert embedded == ["z"]


def optimized_after(table, *changes):
    for change in changes:
        table.update(*change)
    table.optimize(cleanup_older_than=timedelta(0))


@pytest.fixture
def docs(tmp_path):
    rows = [{"id": id, "text": "a", "n": 0} for id in range(30)]
    table = lancedb.connect(tmp_path / "db").create_table("docs", rows[:20])
    table.add(rows[20:])
    return table


@pytest.mark.filterwarnings("ignore:optimize")
def test_reembedding_after_a_cleanup_embeds_only_the_text_that_changed(tmp_path, docs):
    example = runpy.run_path(str(ROOT / "examples/reembed.py"))
    vectors = lancedb.connect(tmp_path / "search").create_table("vectors", schema=example["schema"](1))

    def embedded():
        texts = []

        def embed(new):
            texts.extend(new)
            return [[ord(text)] for text in new]

        example["reembed"](docs.uri, vectors, embed, state=tmp_path / "state", follow=False)
        return texts

    assert embedded() == ["a"] * 30
    optimized_after(docs)
    assert embedded() == []
    optimized_after(docs, ("id < 9", {"n": 1}))
    assert embedded() == []
    docs.delete("id = 3")
    optimized_after(docs, ("id = 25", {"text": "b"}))
    assert embedded() == ["b"]
    held = {row["id"]: row["vector"] for row in vectors.to_arrow().to_pylist()}
    assert held == {id: [ord("b" if id == 25 else "a")] for id in range(30) if id != 3}


@pytest.mark.filterwarnings("ignore:optimize")
def test_the_duckdb_mirror_gets_only_what_a_gap_changed_unless_its_columns_changed(tmp_path, docs):
    mirror, database = (
        runpy.run_path(str(ROOT / "examples/mirror_to_duckdb.py"))["mirror"],
        tmp_path / "m.duckdb",
    )

    def changes_so_far():
        mirror(str(tmp_path / "db"), str(database), KEYED | {"on_gap": "diff"}, follow=False)
        tables, changes = mirrored(database)
        assert tables == tables_in(tmp_path / "db")
        return changes

    assert changes_so_far() == 30
    optimized_after(docs)
    assert changes_so_far() == 30
    optimized_after(docs, ("id = 1", {"n": 1}))
    assert changes_so_far() == 31
    docs.add_columns({"twice": "id * 2"})
    optimized_after(docs, ("id = 1", {"n": 1}))
    assert changes_so_far() == 61


def test_the_duckdb_mirror_takes_the_columns_that_changed_while_a_table_was_empty(tmp_path):
    mirror = runpy.run_path(str(ROOT / "examples/mirror_to_duckdb.py"))["mirror"]
    source, database = tmp_path / "db", tmp_path / "m.duckdb"

    def follow():
        mirror(str(source), str(database), KEYED | {"on_gap": "diff"}, follow=False)

    db = lancedb.connect(source)
    db.create_table("prices", [{"id": 1, "price": 1}])
    follow()
    db.drop_table("prices")
    prices = db.create_table("prices", schema=pa.schema({"id": pa.int64(), "price": pa.float64()}))
    follow()
    prices.add([{"id": 1, "price": 1.5}])
    follow()
    assert mirrored(database)[0] == tables_in(source)
