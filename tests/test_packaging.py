"""What is installed works outside the checkout, and the three packages import one way."""

import ast
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import venv
import zipfile

import pytest

from tests.support.graphs import CHECKOUT

PACKAGES = ("store", "feed", "connector")
PIP = [sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check"]


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree's product, committed to a repository of its own."""
    folder = tmp_path_factory.mktemp("repository")
    for name in PACKAGES:
        shutil.copytree(CHECKOUT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(CHECKOUT / name, folder)
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@localhost", "-c", "commit.gpgsign=false"]
    for step in (["init", "--quiet"], ["add", "."], ["commit", "--quiet", "--message", "All"]):
        subprocess.run([*git, *step], cwd=folder, check=True)
    return folder


def test_a_wheel_built_from_git_holds_every_file_and_its_demo_runs_elsewhere(repository, tmp_path):
    build = ["wheel", "--no-deps", "--no-build-isolation", "--wheel-dir", tmp_path]
    subprocess.run([*PIP, *build, f"git+{repository.as_uri()}"], check=True)
    (wheel,) = tmp_path.glob("*.whl")
    files = {path.relative_to(repository) for name in PACKAGES for path in (repository / name).rglob("*.*")}
    assert {f"omnifeed/{path}" for path in files} <= set(zipfile.ZipFile(wheel).namelist())

    # The dependencies are borrowed from this environment; its link to the checkout is not followed.
    home = tmp_path / "venv"
    venv.create(home)
    subprocess.run([*PIP, "--python", home / "bin/python", "install", "--no-deps", wheel], check=True)
    (site,) = home.glob("lib/*/site-packages")
    (site / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    where = [home / "bin/python", "-c", "import omnifeed.connector as c; print(c.__file__)"]
    assert subprocess.check_output(where, cwd=tmp_path, env=env, text=True).startswith(str(site))
    demo = subprocess.run(
        [home / "bin/omnifeed", "demo"], cwd=tmp_path, env=env, capture_output=True, text=True
    )
    assert (demo.returncode, demo.stderr) == (0, "")
    assert re.search(r"update +Person +ada +age: ", demo.stdout)
    assert 'omnifeed_transactions_total{outcome="committed"}' in demo.stdout


def imports(package):
    """The first name of everything that the package imports, its neighbours included."""
    for path in (CHECKOUT / package).rglob("*.py"):
        depth = len(path.relative_to(CHECKOUT).parts)
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                yield from (alias.name.partition(".")[0] for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and node.level in (0, depth):
                yield (node.module or "").partition(".")[0]


@pytest.mark.parametrize(
    ("package", "uses", "never"),
    [
        ("store", "lance", {"feed", "connector", "confluent_kafka"}),
        ("feed", "store", {"connector", "lance", "confluent_kafka", "orjson", "json", "time"}),
        ("connector", "feed", {"lance"}),
    ],
)
def test_imports_run_one_way(package, uses, never):
    found = set(imports(package))
    assert uses in found
    assert not found & never
