"""`log` of a graph, without settings, counts without a pipeline."""

import json
import subprocess
import sys

from tests.support.cli import omnifeed

_PROGRAM = """
import sys
from omnifeed.connector.cli.main import invoke
assert invoke(["log", sys.argv[1], "--json"]) == 0
assert "omnifeed.connector.pipeline" not in sys.modules
"""


def test_it_imports_no_pipeline_and_counts_as_one_does(recorded):
    graph = recorded("branches").graph
    done = subprocess.run([sys.executable, "-c", _PROGRAM, graph], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    through_a_pipeline = omnifeed("log", graph, "--name", "any", "--json").lines
    assert list(map(json.loads, done.stdout.splitlines())) == through_a_pipeline
