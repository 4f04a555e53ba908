"""Runs this folder's Java programs on Kafka Connect's and Flink's real jars.

`python -m tests.consumers.java` fetches the jars ahead of time.
"""

import json
import os
import subprocess
import sys
from decimal import Decimal
from pathlib import Path

from tests.support import tools
from tests.support.kafka import VERSION

FLINK = "2.2.1"
FLINK_KAFKA = "org.apache.flink:flink-sql-connector-kafka:5.0.0-2.2"
FLINK_AVRO = "org.apache.flink:flink-sql-avro-confluent-registry:2.1.0"

_HERE = Path(__file__).parent
_QUICK = ["-XX:TieredStopAtLevel=1", "-XX:+UseSerialGC", "-XX:-UsePerfData"]


def connect_jars():
    return tools.maven_jars(f"org.apache.kafka:connect-json:{VERSION}")


def flink_jars():
    """Flink's distribution, which its makers publish on PyPI. None of its Python is used."""

    def fetch(folder):
        options = ["--target", str(folder), "--no-deps", "--quiet"]
        tools._run([sys.executable, "-m", "pip", "install", *options, f"apache-flink-libraries=={FLINK}"])

    home = tools._cached(f"flink-{FLINK}", fetch) / "pyflink"
    return [*sorted((home / "lib").glob("*.jar")), *tools.maven_jars(FLINK_KAFKA, FLINK_AVRO)]


def compiled(program, jars, folder):
    """A function from the program's standard input and arguments to its lines of JSON."""
    classpath = os.pathsep.join(map(str, [folder, *jars]))
    sources = [_HERE / f"{name}.java" for name in (program, "Json")]
    _java(
        "-m", "jdk.compiler/com.sun.tools.javac.Main", "-proc:none", "-d", folder, "-cp", classpath, *sources
    )

    def run(text, *arguments):
        output = _java(f"-Djava.io.tmpdir={folder}", "-cp", classpath, program, *arguments, text=text)
        return [json.loads(line, object_hook=_revive) for line in output.splitlines()]

    return run


def _java(*arguments, text=""):
    result = subprocess.run([tools.java(), *_QUICK, *arguments], input=text.encode(), capture_output=True)
    errors = [line for line in result.stderr.decode().splitlines() if not line.startswith("\t")]
    assert result.returncode == 0, "\n".join(errors)[-6000:]
    return result.stdout


def _revive(value):
    if "$decimal" in value:
        return Decimal(value["$decimal"])
    return bytes.fromhex(value["$bytes"]) if "$bytes" in value else value


if __name__ == "__main__":
    print(f"{len(connect_jars())} jars of Kafka Connect, and {len(flink_jars())} of Flink")
