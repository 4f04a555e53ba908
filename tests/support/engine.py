"""Drives the real engine, whose binaries OMNIGRAPH_BIN and OMNIGRAPH_SERVER_BIN name.

graph = Engine(tmp_path, schema_text)     # skips the test without the binaries
graph.load([{"type": "Person", "data": {"handle": "ada"}}])
with graph.serve() as url:
    ...
"""

import json
import os
import subprocess
from contextlib import contextmanager
from pathlib import Path

import httpx
import pytest

from tests.support.graphs import lines
from tests.support.processes import Server, free_port


def binary(variable):
    if not os.environ.get(variable):
        pytest.skip(f"{variable} does not name a binary of the real engine")
    return os.environ[variable]


class Engine:
    """A new graph `crm` in `folder`, at `path`.

    The server serves only graphs of a cluster, so `folder` is made one. `policy` is {actor: [actions]}.
    """

    def __init__(self, folder, schema, policy=None):
        self._cli = binary("OMNIGRAPH_BIN")
        self.folder = Path(folder)
        self.path = self.folder / "graphs/crm.omni"
        self.folder.mkdir(parents=True, exist_ok=True)
        config = {"version": 1, "graphs": {"crm": {"schema": "crm.pg"}}}
        if policy:
            rules = [{"id": a, "allow": {"actors": {"group": a}, "actions": policy[a]}} for a in policy]
            bundle = {"version": 1, "groups": {actor: [actor] for actor in policy}, "rules": rules}
            (self.folder / "crm.policy.yaml").write_text(json.dumps(bundle))
            config["policies"] = {"crm": {"file": "crm.policy.yaml", "applies_to": ["crm"]}}
        (self.folder / "cluster.yaml").write_text(json.dumps(config))
        (self.folder / "crm.pg").write_text(schema)
        self.run("cluster", "import", "--config", self.folder)
        self.run("cluster", "apply", "--config", self.folder)

    def run(self, *arguments):
        """Any command of the CLI. Returns what it printed."""
        done = subprocess.run([self._cli, *arguments], capture_output=True, text=True, env=self._env())
        if done.returncode:
            raise RuntimeError(f"omnigraph {' '.join(map(str, arguments))}:\n{done.stdout}{done.stderr}")
        return done.stdout

    def load(self, rows, mode="merge", branch="main"):
        """`rows` are the engine's JSON lines, or the path of a file of them."""
        if not isinstance(rows, Path):
            text, rows = "".join(json.dumps(row) + "\n" for row in rows), self.folder / "load.jsonl"
            rows.write_text(text)
        self.run("load", "--data", rows, "--mode", mode, "--branch", branch, "--store", self.path, "--yes")

    def mutate(self, statements, branch="main"):
        self.run("mutate", "-e", f"query q() {{ {statements} }}", "--branch", branch, "--store", self.path)

    def apply_schema(self, schema):
        (self.folder / "crm.pg").write_text(schema)
        self.run("cluster", "apply", "--config", self.folder)

    def branch(self, verb, name, *more):
        """`verb` is create, delete or merge."""
        self.run("branch", verb, name, *more, "--store", self.path, "--yes")

    def optimize(self):
        self.run("optimize", self.path)

    def cleanup(self, keep=1):
        self.run("cleanup", self.path, "--keep", str(keep), "--confirm")

    def export(self, branch="main"):
        return lines(self.run("export", "--branch", branch, "--store", self.path))

    def adopt(self, graph):
        """Puts another graph's folder in the place of this one, to serve a recording."""
        self.path.rename(self.path.with_suffix(".replaced"))
        Path(graph).rename(self.path)

    @contextmanager
    def serve(self, tokens=None, port=None):
        """Yields the graph's URL on loopback. `tokens` is {actor: bearer token}."""
        origin = f"127.0.0.1:{port or free_port()}"
        command = [binary("OMNIGRAPH_SERVER_BIN"), "--cluster", self.folder, "--bind", origin]
        access = {"OMNIGRAPH_SERVER_BEARER_TOKENS_JSON": json.dumps(tokens)} if tokens else {}
        command += [] if tokens else ["--unauthenticated"]
        with Server(command, self.folder / "server.log", self._env() | access) as server:
            server.wait_until(lambda: _answers(f"http://{origin}/healthz"), "the server answers")
            yield f"http://{origin}/graphs/crm"

    def _env(self):
        """Nothing of the operator's own settings or credentials."""
        return {"PATH": os.environ.get("PATH", ""), "HOME": str(self.folder)}


def _answers(url):
    try:
        return httpx.get(url, trust_env=False).is_success
    except httpx.TransportError:
        return False
