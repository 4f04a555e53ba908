"""What is installed works outside the checkout, and the three packages import one way."""

import ast
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tarfile
import tomllib
import venv
import zipfile

import pytest
import yaml

from tests.deploy.chart import CHART
from tests.support.graphs import CHECKOUT
from tests.support.tools import program

PACKAGES = ("store", "feed", "connector")
SHIPPED = ("pyproject.toml", "constraints.txt", "README.md", "CHANGELOG.md", "LICENSE")
VERSION = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())["project"]["version"]
PIP = [sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check"]


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree's product, committed to a repository of its own."""
    folder = tmp_path_factory.mktemp("repository")
    for name in PACKAGES:
        shutil.copytree(CHECKOUT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in (*SHIPPED, "MANIFEST.in", ".gitignore"):
        shutil.copy(CHECKOUT / name, folder)
    git = [program("git"), "-c", "user.name=test", "-c", "user.email=test@localhost"]
    for step in (["init", "--quiet"], ["add", "."], ["commit", "--quiet", "--no-gpg-sign", "-m", "All"]):
        subprocess.run([*git, *step], cwd=folder, check=True)
    return folder


def product_files(repository):
    return {
        str(path.relative_to(repository)) for name in PACKAGES for path in (repository / name).rglob("*.*")
    }


def assert_installs_and_runs_the_demo(archive, folder):
    # The dependencies are borrowed from this environment; its link to the checkout is not followed.
    home = folder / "venv"
    venv.create(home)
    (site,) = home.glob("lib/*/site-packages")
    (site / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    install = ["install", "--no-deps", "--no-build-isolation", "--ignore-installed", archive]
    subprocess.run([*PIP, "--python", home / "bin/python", *install], check=True)

    def run(command, *arguments):
        env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
        done = subprocess.run(
            [home / "bin" / command, *arguments], cwd=folder, env=env, capture_output=True, text=True
        )
        assert (done.returncode, done.stderr) == (0, "")
        return done.stdout

    assert run("python", "-c", "import omnifeed.connector as c; print(c.__file__)").startswith(str(site))
    assert run("omnifeed", "--version").split()[-1] == VERSION
    demo = run("omnifeed", "demo")
    assert re.search(r"update +Person +ada +age: ", demo)
    assert 'omnifeed_transactions_total{outcome="committed"}' in demo


def test_a_wheel_built_from_git_holds_every_file_and_its_demo_runs_elsewhere(repository, tmp_path):
    build = ["wheel", "--no-deps", "--no-build-isolation", "--wheel-dir", tmp_path]
    env = os.environ | {"PATH": f"{program('git').parent}{os.pathsep}{os.environ['PATH']}"}
    subprocess.run([*PIP, *build, f"git+{repository.as_uri()}"], env=env, check=True)
    wheel = tmp_path / f"omnifeed-{VERSION}-py3-none-any.whl"
    assert {f"omnifeed/{path}" for path in product_files(repository)} <= set(
        zipfile.ZipFile(wheel).namelist()
    )
    assert_installs_and_runs_the_demo(wheel, tmp_path)


def test_the_sdist_holds_every_file_and_its_demo_runs_elsewhere(repository, tmp_path):
    build = [sys.executable, "-m", "build", "--sdist", "--no-isolation", "--outdir", tmp_path, repository]
    subprocess.run(build, cwd=tmp_path, check=True)
    sdist = tmp_path / f"omnifeed-{VERSION}.tar.gz"
    with tarfile.open(sdist) as archive:
        held = {name.partition("/")[2] for name in archive.getnames()}
    assert product_files(repository) | set(SHIPPED) <= held
    assert_installs_and_runs_the_demo(sdist, tmp_path)


def test_the_chart_and_the_changelog_are_at_the_version_of_pyproject():
    chart = yaml.safe_load((CHART / "Chart.yaml").read_text())
    releases = re.findall(r"^## (\d\S+)", (CHECKOUT / "CHANGELOG.md").read_text(), re.MULTILINE)
    assert (chart["version"], chart["appVersion"], releases[0]) == (VERSION,) * 3


def test_the_manual_deploys_this_version():
    manual = (CHECKOUT / "docs" / "deploying.md").read_text()
    assert set(re.findall(r"omnifeed(?::|, version: )(\d[\w.]*)", manual)) == {VERSION}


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


def test_only_store_tells_the_kinds_of_source_apart():
    """The rest goes by what a source can do. The exception is `check --against`, which compares two kinds."""
    switch = re.compile(
        r"""store\.(graph|plain|server)|is_server|(identity\.kind|route) (==|!=|in|not in) ["(\[{]"""
    )
    paths = [path for package in ("feed", "connector") for path in (CHECKOUT / package).rglob("*.py")]
    assert [path.name for path in paths if switch.search(path.read_text())] == ["crosscheck.py"]
