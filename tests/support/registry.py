"""Schema Registries: the real Apicurio, and a stand-in that starts at once and can fail on demand.

The stand-in does not judge compatibility. tests/consumers/test_postgresql.py has the real one do that.
"""

import base64
import json
import ssl
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import httpx
from confluent_kafka.schema_registry import SchemaRegistryClient
from confluent_kafka.schema_registry.avro import AvroDeserializer

from tests.support import tools
from tests.support.processes import Server, free_port

APICURIO = "io.apicurio:apicurio-registry-app:2.3.1.Final:tar.gz:all"


@contextmanager
def reader(url):
    """A function that decodes a key or a value, by Confluent's own deserializer."""
    with SchemaRegistryClient({"url": url}) as client:
        yield AvroDeserializer(client)


class Apicurio(Server):
    """Every subject starts under the rule BACKWARD, as in Confluent's registry."""

    def __init__(self, folder):
        (jar,) = tools.maven_archive(APICURIO).rglob("*-runner.jar")
        port = free_port()
        listen = ["-Dquarkus.http.host=127.0.0.1", f"-Dquarkus.http.port={port}"]
        quick = ["-XX:TieredStopAtLevel=1", "-XX:+UseSerialGC", "-Xmx400m"]
        super().__init__([tools.java(), *quick, *listen, "-jar", jar], folder / "registry.log")
        self.url, self.own_url = (
            f"http://127.0.0.1:{port}/apis/{api}" for api in ("ccompat/v6", "registry/v2")
        )

    def wait_ready(self):
        def answers():
            with suppress(httpx.TransportError):
                return self.request("PUT", "config", {"compatibility": "BACKWARD"}).is_success

        self.wait_until(answers, "the registry answers")
        return self

    def allow_any_schema(self, subject):
        """Through Confluent's API, NONE would only remove a rule that the subject has of its own."""
        rule = {"type": "COMPATIBILITY", "config": "NONE"}
        url = f"{self.own_url}/groups/default/artifacts/{subject}/rules"
        httpx.post(url, json=rule, trust_env=False, timeout=60).raise_for_status()

    def request(self, method, path, body=None):
        return httpx.request(method, f"{self.url}/{path}", json=body, trust_env=False, timeout=60)


class StandInRegistry(ThreadingHTTPServer):
    """`status` answers every request with that error. `refusing` turns down a subject's second schema.

    It refuses as under a transitive rule, by which a schema can fail though it suits the latest version.
    """

    def __init__(self, *, certificate=None, login=None):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.schemas, self.subjects, self.next_id = {}, {}, 1
        self.status, self.refusing, self.login = None, False, login
        self.url = f"http{'s' if certificate else ''}://127.0.0.1:{self.server_port}"
        if certificate:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(certificate)
            self.socket = context.wrap_socket(self.socket, server_side=True)

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def versions(self, subject):
        return [json.loads(self.schemas[id]) for id in self.subjects.get(subject, ())]

    def answer(self, path, schema):
        match path:
            case ["subjects"]:
                return 200, list(self.subjects)
            case ["schemas", "ids", id] if int(id) in self.schemas:
                return 200, {"schema": self.schemas[int(id)]}
            case ["subjects", subject]:
                for version, id in enumerate(self.subjects.get(subject, ()), 1):
                    if self.schemas[id] == schema:
                        return 200, {"subject": subject, "id": id, "version": version, "schema": schema}
            case ["subjects", subject, "versions"] if not schema:
                if subject in self.subjects:
                    return 200, list(range(1, len(self.subjects[subject]) + 1))
            case ["subjects", subject, "versions", number]:
                id = self.subjects[subject][int(number) - 1]
                return 200, {"subject": subject, "id": id, "version": int(number), "schema": self.schemas[id]}
            case ["subjects", subject, "versions"] if self.refusing and subject in self.subjects:
                return 409, {"error_code": 409, "message": "Schema being registered is incompatible"}
            case ["subjects", subject, "versions"]:
                id, self.next_id = self.next_id, self.next_id + 1
                self.schemas[id] = schema
                self.subjects.setdefault(subject, []).append(id)
                return 200, {"id": id}
            case ["compatibility", "subjects", subject, "versions"] if subject in self.subjects:
                return 200, {"is_compatible": not self.refusing}
            case ["compatibility", "subjects", subject, "versions", _] if subject in self.subjects:
                return 200, {"is_compatible": True}
        return 404, {"error_code": 40403, "message": "Not found"}


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def _serve(self):
        registry, sent = self.server, self.rfile.read(int(self.headers.get("Content-Length", 0)))
        login = base64.b64decode(self.headers.get("Authorization", "").removeprefix("Basic ")).decode()
        if registry.login and login != registry.login:
            status, body = 401, {"error_code": 401, "message": f"No such login: {login}"}
        elif registry.status:
            status, body = registry.status, {"error_code": registry.status, "message": "Injected"}
        else:
            path = [unquote(part) for part in urlsplit(self.path).path.split("/")[1:]]
            status, body = registry.answer(path, sent and json.loads(sent)["schema"])
        self.send_response(status)
        self.send_header("Content-Length", str(len(data := json.dumps(body).encode())))
        self.end_headers()
        self.wfile.write(data)

    do_GET = do_POST = _serve
