"""Runs a rendered container as a local process, with only what the manifests give it."""

import os
import re
import sys
from pathlib import Path

import httpx

from tests.deploy.chart import Release
from tests.deploy.dockerfile import ENTRYPOINT
from tests.support.processes import Server

Secrets = dict[str, dict[str, str]]


class Container:
    """Mounts become folders under `root`, and paths in arguments, variables and settings follow them."""

    def __init__(
        self,
        release: Release,
        pod: dict,
        spec: dict,
        root: Path,
        secrets: Secrets,
        claims: dict[str, Path] | None = None,
    ):
        self.spec, self.root = spec, root
        mounts = {mount["mountPath"]: mount["name"] for mount in spec["volumeMounts"]}
        self._mounted = re.compile(
            rf"(?:(?<![\w/:])|(?<=\{{file:))({'|'.join(map(re.escape, mounts))})(?=/|\s|$)"
        )
        volumes = {volume["name"]: volume for volume in pod["spec"]["volumes"]}
        for path, name in mounts.items():
            self._mount(volumes[name], Path(self.local(path)), release, secrets, claims or {})
        self.command = [*spec.get("command", ENTRYPOINT), *map(self.local, spec["args"])]
        self.env = {
            "PATH": os.pathsep.join([str(root / "bin"), str(Path(sys.executable).parent), os.defpath])
        }
        for source in spec.get("envFrom", []):
            self.env |= secrets[source["secretRef"]["name"]]
        for variable in spec["env"]:
            if "value" in variable:
                self.env[variable["name"]] = self.local(variable["value"].replace("$$", "$"))
            elif (source := variable["valueFrom"]["secretKeyRef"])["name"] in secrets or not source[
                "optional"
            ]:
                self.env[variable["name"]] = secrets[source["name"]][source["key"]]

    def local(self, text: str) -> str:
        return self._mounted.sub(lambda found: f"{self.root}{found[0]}", text)

    def start(self) -> Server:
        return Server(self.command, self.root / "log", self.env)

    def probe(self, kind: str) -> int | None:
        """The status that the kubelet's `startup`, `liveness` or `readiness` probe would get."""
        action = self.spec[f"{kind}Probe"]["httpGet"]
        reply = self._get(action["port"], action["path"])
        return reply and reply.status_code

    def metrics(self) -> str:
        reply = self._get(self.spec["ports"][0]["containerPort"], "/metrics")
        return reply.text if reply else ""

    def _get(self, port: int, path: str) -> httpx.Response | None:
        try:
            return httpx.get(f"http://127.0.0.1:{port}{path}", trust_env=False)
        except httpx.TransportError:
            return None

    def _mount(self, volume: dict, at: Path, release: Release, secrets: Secrets, claims: dict) -> None:
        at.parent.mkdir(parents=True, exist_ok=True)
        if "persistentVolumeClaim" in volume:
            at.symlink_to(claims[volume["persistentVolumeClaim"]["claimName"]])
            return
        at.mkdir()
        files = {}
        if "configMap" in volume:
            files = release.one("ConfigMap", volume["configMap"]["name"])["data"]
        elif "secret" in volume:
            files = secrets[volume["secret"]["secretName"]]
        for name, text in files.items():
            (at / name).write_text(self.local(text))
