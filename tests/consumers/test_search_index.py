"""The example that keeps a full-text index of documents."""

import runpy
import sqlite3
import sys
from contextlib import closing, suppress

import pyarrow as pa
import pytest

from tests.support.processes import Server
from tests.support.tools import ROOT
from tests.support.writer import GraphWriter

EXAMPLE = ROOT / "examples/search_index.py"


@pytest.mark.slow
def test_the_index_follows_a_live_graph_and_resumes_after_its_process_has_ended(tmp_path):
    named, database = {"name": pa.string()}, tmp_path / "search.db"
    graph = GraphWriter(
        tmp_path / "g.omni",
        {"Person": named, "Company": named},
        {"WorksAt": ("Person", "Company", {"role": pa.string()})},
    )
    graph.commit(
        append={
            "Person": [{"id": "ada", "name": "Ada Byron"}],
            "Company": [{"id": "acme", "name": "Acme Works"}, {"id": "zeta", "name": "Zeta Works"}],
            "WorksAt": [{"id": "w", "src": "ada", "dst": "acme", "role": "engineer"}],
        }
    )

    def found(words):
        with closing(sqlite3.connect(database)) as db, suppress(sqlite3.OperationalError):
            return sorted(id for (id,) in db.execute("SELECT id FROM companies(?)", [words]))

    with Server([sys.executable, EXAMPLE, graph.path, database], tmp_path / "log") as indexer:
        indexer.wait_until(lambda: found("works") == ["acme", "zeta"], "every company is indexed")
        assert found("staff: byron AND roles: engineer") == ["acme"]
        graph.commit(upsert={"Person": [{"id": "ada", "name": "Ada Lovelace"}]})
        indexer.wait_until(lambda: found("lovelace") == ["acme"], "the new name is indexed")
        assert found("byron") == []
    graph.commit(upsert={"WorksAt": [{"id": "w", "src": "ada", "dst": "zeta"}]}, delete={"Company": ["acme"]})
    runpy.run_path(str(EXAMPLE))["index"](str(graph.path), str(database), follow=False)
    assert (found("lovelace"), found("works"), found("engineer")) == (["zeta"], ["zeta"], [])
