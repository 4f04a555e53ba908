"""Reads the Dockerfile, and follows its steps in a folder, since no container engine runs in the tests."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from dataclasses import dataclass, field
from pathlib import Path

from tests.support.tools import ROOT

_TEXT = re.sub(r"^#.*", "", (ROOT / "Dockerfile").read_text(), flags=re.MULTILINE).replace("\\\n", " ")
STEPS = [tuple(line.split(None, 1)) for line in _TEXT.splitlines() if line.strip()]
ENTRYPOINT: list[str] = json.loads(dict(STEPS)["ENTRYPOINT"])

# The folders that the steps use. Every stage has them in one place, since a venv cannot be moved.
_FOLDERS = re.compile(r"(?<![\w/])/(src|opt|tmp)\b")


@dataclass
class Image:
    root: Path
    env: dict[str, str] = field(default_factory=dict)

    def inside(self, text: str) -> str:
        return _FOLDERS.sub(lambda found: f"{self.root}{found[0]}", text)


def build(folder: Path) -> Image:
    image, earlier_stage, workdir = Image(folder / "root"), folder / "earlier-stage", folder / "root"
    for instruction, given in STEPS:
        rest = image.inside(given)
        match instruction:
            case "FROM":
                if image.root.exists():
                    image.root.rename(earlier_stage)
                (image.root / "tmp").mkdir(parents=True)
            case "WORKDIR":
                workdir = Path(rest)
                workdir.mkdir()
            case "COPY" if given.startswith("--from="):
                _, source, target = given.split()
                Path(image.inside(target)).parent.mkdir(exist_ok=True)
                (earlier_stage / source.lstrip("/")).rename(image.inside(target))
            case "COPY":
                *sources, target = rest.split()
                for source in sources:
                    _copy_from_context(source, workdir / target)
            case "RUN":
                _run(rest, workdir)
            case "ENV":
                pairs = shlex.split(rest.replace("$PATH", os.defpath))
                image.env |= dict(pair.split("=", 1) for pair in pairs)
            case _:
                assert instruction in ("ARG", "LABEL", "USER", "EXPOSE", "ENTRYPOINT", "CMD"), instruction
    shutil.rmtree(earlier_stage)
    return image


def _copy_from_context(source: str, target: Path) -> None:
    assert f"!{source}" in (ROOT / ".dockerignore").read_text().split(), f".dockerignore hides {source}"
    if (ROOT / source).is_dir():
        shutil.copytree(ROOT / source, target, ignore=shutil.ignore_patterns("__pycache__"))
    else:
        shutil.copy(ROOT / source, target)


def _run(command: str, workdir: Path) -> None:
    env = os.environ | {
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        # Compiling every module of every dependency takes most of the time and changes no behaviour.
        "PIP_NO_COMPILE": "0",
    }
    result = subprocess.run(command, shell=True, cwd=workdir, env=env, capture_output=True, text=True)
    assert result.returncode == 0, f"RUN {command}\n{result.stdout[-2000:]}{result.stderr[-2000:]}"
