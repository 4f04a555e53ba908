"""Outside programs and jars for the tests, fetched on first use into one cache folder.

    program("helm")                                  -> Path of the executable
    maven_jars("org.apache.kafka:connect-json:4.3.2") -> [Path, ...], dependencies included
    java()                                           -> Path of a Java 17 or later

The cache is `.tools/` in the checkout, or the folder that TEST_TOOLS_DIR names. Any number of
processes may share it. `python -m tests.support.tools` fetches everything ahead of time.
"""

import fcntl
import functools
import hashlib
import os
import re
import shutil
import subprocess
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NoReturn

import pytest

ROOT = Path(__file__).resolve().parents[2]

_CONDA_PACKAGES = {
    "helm": "kubernetes-helm=4.2.0",
    "minio": "minio-server=2025.01.20.14.49.07",
}
# conda-forge has no promtool. Debian's release pins the version: 2.42 in Debian 12.
_DEBIAN_PROGRAMS = ("prometheus", "promtool")
_COPY_DEPENDENCIES = "org.apache.maven.plugins:maven-dependency-plugin:3.6.1:copy-dependencies"
_POM = """<project>
  <modelVersion>4.0.0</modelVersion>
  <groupId>omnifeed</groupId><artifactId>test-jars</artifactId><version>0</version>
  <dependencies>{}</dependencies>
</project>
"""
_DEPENDENCY = "<dependency><groupId>{}</groupId><artifactId>{}</artifactId><version>{}</version></dependency>"


class ToolError(RuntimeError):
    """A tool is missing or could not be fetched."""


def cache_dir() -> Path:
    folder = Path(os.environ.get("TEST_TOOLS_DIR") or ROOT / ".tools").resolve()
    folder.mkdir(parents=True, exist_ok=True)
    return folder


@contextmanager
def file_lock(path: Path) -> Iterator[None]:
    """Exclude other processes. The kernel lets go when the holder dies."""
    with path.open("a") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        yield


def unavailable(reason: str) -> NoReturn:
    """Skip the test, except under CI=true, where a skip would hide it for good."""
    if os.environ.get("CI", "").lower() == "true":
        pytest.fail(reason, pytrace=False)
    pytest.skip(reason)


@functools.cache
def java() -> Path:
    """Java 17 or later, from PATH or JAVA_HOME. Without one, a test fails: it never skips."""
    candidates = [shutil.which("java")]
    if home := os.environ.get("JAVA_HOME"):
        candidates.append(shutil.which("java", path=Path(home, "bin")))
    seen = []
    for found in filter(None, candidates):
        banner = subprocess.run([found, "-version"], capture_output=True, text=True).stderr
        version = re.search(r'version "(\d+)', banner)
        if version and int(version[1]) >= 17:
            return Path(found)
        seen.append(f"{found} is older or does not run")
    raise ToolError(
        f"The tests run Apache Kafka, which needs Java 17 or later: {'; '.join(seen) or 'none is on PATH'}. "
        "Install it (on Debian, scripts/install-tools does)."
    )


def maven_jars(*coordinates: str) -> list[Path]:
    """The jars of `group:artifact:version` coordinates and of all that they need at run time."""

    def fetch(folder: Path) -> None:
        java()
        maven = shutil.which("mvn")
        if not maven:
            raise ToolError(
                f"Maven is needed to fetch {', '.join(coordinates)}, and `mvn` is not on PATH. "
                "Install it (on Debian, scripts/install-tools does)."
            )
        folder.mkdir()
        pom = folder / "pom.xml"
        pom.write_text(_POM.format("".join(_DEPENDENCY.format(*each.split(":")) for each in coordinates)))
        options = ["-DincludeScope=runtime", f"-DoutputDirectory={folder}"]
        _run([maven, "--batch-mode", "--quiet", "--file", str(pom), _COPY_DEPENDENCIES, *options])

    digest = hashlib.sha256(" ".join(coordinates).encode()).hexdigest()[:10]
    return sorted(_cached(f"{coordinates[0].split(':')[1]}-{digest}", fetch).glob("*.jar"))


def program(name: str) -> Path:
    """`helm`, `minio`, `prometheus` or `promtool`: the one on PATH, else conda-forge's or Debian's."""
    try:
        return _program(name)
    except ToolError as error:
        unavailable(str(error))


def _program(name: str) -> Path:
    if found := shutil.which(name):
        return Path(found)
    return _from_debian(name) if name in _DEBIAN_PROGRAMS else _from_conda(name)


def _from_debian(name: str) -> Path:
    """Unpacked rather than installed, which would need root and start a service."""

    def fetch(folder: Path) -> None:
        if not shutil.which("apt-get"):
            raise ToolError(
                f"`{name}` is not on PATH, and only on Debian can the tests fetch it. Install it."
            )
        folder.mkdir()
        # promtool has a package of its own from Debian 13.
        known = subprocess.run(["apt-cache", "show", name], capture_output=True).stdout
        _run(["apt-get", "download", name if known else "prometheus"], folder)
        (archive,) = folder.glob("*.deb")
        _run(["dpkg-deb", "--extract", str(archive), str(folder)])
        archive.unlink()

    return _cached(f"{name}-debian", fetch) / "usr" / "bin" / name


def _from_conda(name: str) -> Path:
    package = _CONDA_PACKAGES[name]

    def fetch(folder: Path) -> None:
        installer = shutil.which("micromamba") or shutil.which("mamba") or shutil.which("conda")
        if not installer:
            raise ToolError(
                f"`{name}` is not on PATH, and neither is micromamba, which would fetch it from conda-forge. "
                "Install either."
            )
        channel = ["--override-channels", "--channel", "conda-forge"]
        _run([installer, "create", "--yes", "--quiet", "--prefix", str(folder), *channel, package])

    return _cached(package.replace("=", "-"), fetch) / "bin" / name


def _cached(name: str, fetch: Callable[[Path], None]) -> Path:
    # A marker rather than a rename into place, because conda writes its prefix into the files.
    folder = cache_dir() / name
    complete = folder / ".complete"
    if not complete.exists():
        with file_lock(cache_dir() / f"{name}.lock"):
            if not complete.exists():
                shutil.rmtree(folder, ignore_errors=True)
                fetch(folder)
                complete.touch()
    return folder


def _run(command: list[str], cwd: Path | None = None) -> None:
    result = subprocess.run(command, cwd=cwd, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    if result.returncode:
        raise ToolError(f"`{' '.join(command)}` failed:\n{result.stdout[-2000:]}")


def _fetch_all() -> None:
    from tests.support.kafka import classpath

    classpath()
    for name in (*_CONDA_PACKAGES, *_DEBIAN_PROGRAMS):
        print(f"{name}: {_program(name)}")


if __name__ == "__main__":
    try:
        _fetch_all()
    except RuntimeError as error:
        raise SystemExit(str(error)) from None
