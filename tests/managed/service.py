"""One broker that stands in for every managed service: it has their logins, and a topic policy."""

import re
import subprocess
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import yaml

from tests.consumers.secured import certificate
from tests.support.cli import Connector
from tests.support.graphs import CHECKOUT
from tests.support.kafka import Cluster, classpath
from tests.support.tools import java

PASSWORD, AWS_SECRET = "correct-horse-7", "battery-staple-9"
_SECURITY = "org.apache.kafka.common.security"
_LISTENER = {
    "ssl.keystore.type": "PEM",
    "sasl.enabled.mechanisms": "PLAIN,SCRAM-SHA-256,OAUTHBEARER",
    "plain.sasl.jaas.config": f"{_SECURITY}.plain.PlainLoginModule required "
    f'user_feed="{PASSWORD}" "user_$ConnectionString"="{PASSWORD}";',
    "scram-sha-256.sasl.jaas.config": f"{_SECURITY}.scram.ScramLoginModule required;",
    "oauthbearer.sasl.jaas.config": f"{_SECURITY}.oauthbearer.OAuthBearerLoginModule required "
    f'unsecuredLoginStringClaim_sub="broker" region="us-east-1" secret="{AWS_SECRET}";',
    "oauthbearer.sasl.server.callback.handler.class": "IamValidator",
    # As on MSK, a connection must log in again before its token expires.
    "oauthbearer.connections.max.reauth.ms": 3_600_000,
}


@dataclass(frozen=True)
class Service:
    """`secure` is the listener that asks for a login. `brokers` is one that does not."""

    brokers: str
    secure: str
    authority: Path

    def documented(self, heading):
        """The `kafka` settings under this heading of the manual, for this broker."""
        page = (CHECKOUT / "docs/kafka.md").read_text()
        block = re.search(rf"^#+ {heading}\n.*?```yaml\n(.*?)```", page, re.DOTALL | re.MULTILINE)[1]
        kafka = yaml.safe_load(block)["kafka"] | {"brokers": self.secure, "replication_factor": 1}
        return kafka | {"client": kafka.get("client", {}) | {"ssl.ca.location": str(self.authority)}}

    def connector(self, heading, source, name):
        settings = {f"kafka.{key}": value for key, value in self.documented(heading).items()}
        return Connector(source, self.secure, name, settings)


@contextmanager
def managed_broker(folder):
    javac = [java(), "-XX:TieredStopAtLevel=1", "-m", "jdk.compiler/com.sun.tools.javac.Main", "-proc:none"]
    subprocess.run(
        [*javac, "-d", folder, "-cp", classpath(), *Path(__file__).parent.glob("*.java")], check=True
    )
    authority, keystore = certificate(folder, "broker")
    listener = _LISTENER | {"ssl.keystore.location": keystore}
    properties = {f"listener.name.secure.{key}": value for key, value in listener.items()}
    properties["create.topic.policy.class.name"] = "TopicPolicy"
    with Cluster(
        properties=properties,
        listeners={"SECURE": "SASL_SSL"},
        scram_users={"feed": PASSWORD},
        plugins=folder,
    ) as cluster:
        yield Service(cluster.brokers, cluster.bootstrap("SECURE"), authority)
