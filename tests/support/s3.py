"""A real S3 server (MinIO) on loopback, and a proxy in front of it that counts and misbehaves.

    uri = s3.upload(folder, f"{name}/crm.omni")       # s3://lake/…; `s3` is the session fixture
    lance.dataset(uri, storage_options=s3.reader.storage_options)
    subprocess.run(command, env=os.environ | s3.reader.env)
    s3.sync(folder, f"{name}/crm.omni")               # again, after the folder has changed

    with s3.proxy() as proxy:
        proxy.inject(Status(503), times=2, match="/data/")
        open_with(proxy.reader.storage_options)
        assert len(proxy.requests) < 10

`reader` may only get and list; `writer` may do anything.
"""

import hashlib
import io
import json
import os
import shutil
import tempfile
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path

import httpx
from minio import Minio, MinioAdmin
from minio.credentials import StaticProvider

from tests.support.http_proxy import HttpProxy
from tests.support.processes import Server, free_port
from tests.support.tools import program

BUCKET = "lake"
REGION = "us-east-1"

_READ_ONLY = {
    "Version": "2012-10-17",
    "Statement": [
        {"Effect": "Allow", "Action": ["s3:ListBucket"], "Resource": [f"arn:aws:s3:::{BUCKET}"]},
        {"Effect": "Allow", "Action": ["s3:GetObject"], "Resource": [f"arn:aws:s3:::{BUCKET}/*"]},
    ],
}


@dataclass(frozen=True)
class Access:
    """Endpoint, region and keys, all explicit so that no client goes looking for its own."""

    endpoint: str
    key: str
    secret: str

    @property
    def storage_options(self) -> dict[str, str]:
        return {
            "aws_endpoint": self.endpoint,
            "aws_region": REGION,
            "aws_access_key_id": self.key,
            "aws_secret_access_key": self.secret,
            "allow_http": "true",
        }

    @property
    def env(self) -> dict[str, str]:
        return {
            "AWS_ENDPOINT": self.endpoint,
            "AWS_ENDPOINT_URL": self.endpoint,
            "AWS_REGION": REGION,
            "AWS_DEFAULT_REGION": REGION,
            "AWS_ACCESS_KEY_ID": self.key,
            "AWS_SECRET_ACCESS_KEY": self.secret,
            "AWS_ALLOW_HTTP": "true",
            "AWS_EC2_METADATA_DISABLED": "true",
        }


class S3:
    def __init__(self) -> None:
        self._port = free_port()
        self._address = f"127.0.0.1:{self._port}"
        self.writer = Access(f"http://{self._address}", "writer", "writer-secret")
        self.reader = Access(f"http://{self._address}", "reader", "reader-secret")
        self.client = Minio(
            endpoint=self._address,
            access_key=self.writer.key,
            secret_key=self.writer.secret,
            region=REGION,
            secure=False,
        )

    def __enter__(self) -> "S3":
        minio = program("minio")
        with ExitStack() as stack:
            folder = Path(tempfile.mkdtemp(prefix="s3-"))
            stack.callback(shutil.rmtree, folder, ignore_errors=True)
            env = {
                "PATH": os.environ["PATH"],
                "HOME": str(folder),
                "MINIO_ROOT_USER": self.writer.key,
                "MINIO_ROOT_PASSWORD": self.writer.secret,
                "MINIO_SITE_REGION": REGION,
                "MINIO_BROWSER": "off",
                "MINIO_UPDATE": "off",
                "MINIO_CALLHOME_ENABLE": "off",
                "MINIO_SCANNER_SPEED": "slowest",
            }
            command = [minio, "server", "--quiet", "--address", self._address, folder / "data"]
            server = stack.enter_context(Server(command, folder / "log", env))
            server.wait_until(self._is_ready, "it served")
            self.client.make_bucket(bucket_name=BUCKET)
            self._add_reader(folder / "policy.json")
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_) -> None:
        self._stack.close()

    def uri(self, prefix: str) -> str:
        return f"s3://{BUCKET}/{prefix}"

    def keys(self, prefix: str) -> list[str]:
        """The objects under a prefix, relative to it."""
        return sorted(self._etags(prefix))

    def upload(self, folder: Path, prefix: str) -> str:
        """Copy the files that are new or changed, and return the URI.

        As with a real writer, a live reader never meets a version whose files are still to come:
        Lance manifests go after other files, oldest first, and a graph's `__manifest` goes last.
        """
        etags = self._etags(prefix)
        for key in sorted(sorted(_files(folder), reverse=True), key=_publishing_order):
            content = (folder / key).read_bytes()
            if etags.get(key) != hashlib.md5(content).hexdigest():
                self.put(f"{prefix}/{key}", content)
        return self.uri(prefix)

    def sync(self, folder: Path, prefix: str) -> str:
        """`upload`, then delete the objects whose files are gone, manifests first."""
        uri = self.upload(folder, prefix)
        for key in sorted(self._etags(prefix).keys() - _files(folder), key=_publishing_order, reverse=True):
            self.delete(f"{prefix}/{key}")
        return uri

    def put(self, key: str, content: bytes) -> None:
        # In one part, so that the ETag is the MD5.
        self.client.put_object(
            bucket_name=BUCKET,
            object_name=key,
            data=io.BytesIO(content),
            length=len(content),
            part_size=1 << 30,
        )

    def delete(self, key: str) -> None:
        self.client.remove_object(bucket_name=BUCKET, object_name=key)

    def proxy(self) -> "S3Proxy":
        return S3Proxy(self._port, self.reader, self.writer)

    def _etags(self, prefix: str) -> dict[str, str]:
        found = self.client.list_objects(bucket_name=BUCKET, prefix=f"{prefix}/", recursive=True)
        return {each.object_name.removeprefix(f"{prefix}/"): each.etag for each in found}

    def _is_ready(self) -> bool:
        try:
            return httpx.get(f"{self.writer.endpoint}/minio/health/cluster", trust_env=False).is_success
        except httpx.TransportError:
            return False

    def _add_reader(self, policy_file: Path) -> None:
        credentials = StaticProvider(self.writer.key, self.writer.secret)
        admin = MinioAdmin(endpoint=self._address, credentials=credentials, region=REGION, secure=False)
        policy_file.write_text(json.dumps(_READ_ONLY))
        admin.policy_add("get-and-list", policy_file=str(policy_file))
        admin.user_add(self.reader.key, self.reader.secret)
        admin.policy_set("get-and-list", user=self.reader.key)


class S3Proxy(HttpProxy):
    """An `HttpProxy` with the server's two credentials pointed at it."""

    def __init__(self, port: int, reader: Access, writer: Access):
        super().__init__(port)
        self.reader = replace(reader, endpoint=self.url)
        self.writer = replace(writer, endpoint=self.url)


def _files(folder: Path) -> set[str]:
    return {path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()}


def _publishing_order(key: str) -> tuple[bool, bool, bool]:
    parts = key.split("/")
    return "__manifest" in parts, "_versions" in parts or "_refs" in parts, not key.endswith(".manifest")
