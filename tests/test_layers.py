"""The source keeps to the layers that docs/architecture.md states. Lazy and type-only imports count too."""

import ast
import re
from collections import defaultdict
from graphlib import TopologicalSorter

import pytest

from tests.support.graphs import CHECKOUT

PAGE = (CHECKOUT / "docs/architecture.md").read_text()
PACKAGES = ["store", "feed", "connector"]
KINDS_OF_SOURCE = ["graph", "plain", "server", "many"]


def module_of(path):
    return path.relative_to(CHECKOUT).with_suffix("").parts


def imports_of(path):
    """Our own modules as tuples of names, and the top-level names of libraries."""
    own, libraries = set(), set()
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import):
            libraries.update(alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            libraries.add(node.module.partition(".")[0])
        elif isinstance(node, ast.ImportFrom):
            base = (*module_of(path)[: -node.level], *(node.module.split(".") if node.module else ()))
            candidates = [((*base, alias.name), base, (*base, "__init__")) for alias in node.names]
            own.update(next(module for module in each if module in FILES) for each in candidates)
    return own, libraries


FILES = {module_of(path): path for package in PACKAGES for path in (CHECKOUT / package).rglob("*.py")}
IMPORTS = {module: imports_of(path) for module, path in FILES.items()}


def importers(is_wanted):
    return {"/".join(module) for module, (own, _) in IMPORTS.items() if any(map(is_wanted, own))}


def test_each_package_imports_only_those_before_it():
    for module, (own, _) in IMPORTS.items():
        assert all(PACKAGES.index(other[0]) <= PACKAGES.index(module[0]) for other in own), module


def test_each_folder_of_the_connector_imports_only_those_above_it_in_the_table():
    table = PAGE[PAGE.index("| Folder of `connector/`") :].partition("\n\n")[0]
    layers = re.findall(r"^\| `(\w+)/`", table, re.MULTILINE)
    inside = {
        module: own for module, (own, _) in IMPORTS.items() if module[0] == "connector" and len(module) > 2
    }
    assert set(layers) == {module[1] for module in inside}
    upward = [
        ("/".join(module), "/".join(other))
        for module, own in inside.items()
        for other in own
        if other in inside and layers.index(other[1]) > layers.index(module[1])
    ]
    assert upward == []


def test_no_files_import_each_other():
    graph = {"/".join(module): set(map("/".join, own)) for module, (own, _) in IMPORTS.items()}
    assert len(list(TopologicalSorter(graph).static_order())) == len(FILES)


def test_no_two_public_classes_share_a_name():
    homes = defaultdict(list)
    for module, path in FILES.items():
        for name in re.findall(r"^class ([A-Z]\w*)", path.read_text(), re.MULTILINE):
            homes[name].append("/".join(module))
    assert homes and {name: files for name, files in homes.items() if len(files) > 1} == {}


def test_only_the_pipeline_knows_its_context():
    users = importers(lambda module: module == ("connector", "pipeline", "context"))
    assert users and all(user.startswith("connector/pipeline/") for user in users)


def test_only_the_store_and_the_commands_know_the_kinds_of_source():
    users = importers(lambda module: module[0] == "store" and module[1] in KINDS_OF_SOURCE)
    allowed = ("store/", "connector/ops/", "connector/cli/")
    assert users and {user for user in users if not user.startswith(allowed)} == set()


@pytest.mark.parametrize(
    ("library", "places"),
    [
        ("lance", ("store/",)),
        ("confluent_kafka", ("connector/sinks/kafka/", "connector/formats/avro/", "connector/ops/demo")),
        ("inotify_simple", ("connector/turns/watcher",)),
    ],
)
def test_a_library_stays_in_its_place(library, places):
    users = {"/".join(module) for module, (_, libraries) in IMPORTS.items() if library in libraries}
    assert users and {user for user in users if not user.startswith(places)} == set()


def test_the_pipeline_and_all_below_it_know_kafka_only_as_a_sink():
    users = importers(lambda module: module[:3] == ("connector", "sinks", "kafka"))
    assert {user.split("/")[1] for user in users} <= {"sinks", "runtime", "ops", "cli"}


@pytest.mark.parametrize(
    "module", ["connector/pipeline/planner", "connector/resync/policy", "connector/catalog/evolution"]
)
def test_a_pure_decision_has_no_clock_and_no_sink(module):
    own, libraries = IMPORTS[tuple(module.split("/"))]
    assert libraries.isdisjoint({"time", "datetime", "random", "threading", "os"})
    assert not [other for other in own if other == ("store", "clock") or other[1] in ("sinks", "publishing")]
