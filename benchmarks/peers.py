"""What omnifeed is compared with. Each peer is spared whatever work it fairly can be.

OmniGraph's feed is `GET /changes` over one loopback connection, in the largest pages that it allows, and its
responses are parsed off the clock. Lance's `delta()` is given the versions, and is timed for opening one,
reading its changes and encoding each with orjson. The bare loop passes records that are in memory already to
omnifeed's own producer, 100,000 in each transaction.
"""

import time
from contextlib import contextmanager

import httpx
import lance
import orjson

from benchmarks.product import settings_of
from benchmarks.timing import Sample
from omnifeed.connector.sinks.kafka.clients import Clients
from omnifeed.connector.sinks.kafka.producer import Transactions
from omnifeed.connector.sinks.kafka.topics import Topics

_LARGEST_PAGE = 8_192


@contextmanager
def engine_feed(url):
    with httpx.Client(base_url=url, trust_env=False, timeout=600) as http:
        yield EngineFeed(http)


class EngineFeed:
    """The engine's feed over one connection. Only the requests are timed, not the parsing of replies."""

    def __init__(self, http):
        self._http = http
        self.seek("now")

    def seek(self, start):
        self._position = {"start": start}
        if start == "now":
            self.drain()

    def page(self, limit=_LARGEST_PAGE):
        """The seconds that one request took, and its reply."""
        started = time.perf_counter()
        reply = self._http.get("/changes", params=self._position | {"limit": limit})
        seconds = time.perf_counter() - started
        if not reply.is_success:
            raise RuntimeError(f"The engine's feed answered {reply.status_code}: {reply.text}")
        page = orjson.loads(reply.content)
        token = page.get("next_page_token")
        self._position = {"page_token": token} if token else {"cursor": page["cursor"]}
        return seconds, page

    def drain(self):
        total, changes = 0.0, 0
        while True:
            seconds, page = self.page()
            total, changes = total + seconds, changes + changes_in(page)
            if page.get("caught_up"):
                return Sample(total, changes)


def changes_in(page):
    return sum(len(block["changes"]) for block in page["blocks"])


class Delta:
    """Lance's `delta()` on a graph's only table, as JSON lines or as Arrow. It is told the table's versions for free.

    It gives no before image, no order, and for a delete only a row id.
    """

    def __init__(self, graph, *, encode=True):
        self._count = _encode if encode else lambda batches: sum(map(len, batches))
        (table,) = (graph / "nodes").iterdir()
        self._manifest, self._dataset = graph / "__manifest", lance.dataset(table)

    def pins(self):
        """The versions of the table that the graph's commits name, oldest first."""
        rows = lance.dataset(self._manifest).to_table(["table_version"], "object_type = 'table_version'")
        return sorted(rows["table_version"].to_pylist())

    def between(self, before, after):
        delta = self._dataset.checkout_version(after).delta(begin_version=before, end_version=after)
        written = self._count(delta.get_inserted_rows()) + self._count(delta.get_updated_rows())
        deleted = self._count(delta.get_deleted_row_ids())
        # No commit both writes and deletes, but the generator's update gives its row a new id.
        return written or deleted

    def along(self, pins):
        return sum(map(self.between, pins, pins[1:]))


class PlainDelta(Delta):
    """The same on a plain table, each of whose versions is a commit."""

    def __init__(self, table):
        self._count, self._dataset = _encode, lance.dataset(table)

    def pins(self):
        return list(range(1, self._dataset.version + 1))


def _encode(batches):
    return sum(len([orjson.dumps(row) for row in batch.to_pylist()]) for batch in batches)


class BareLoop:
    """Hands ready-made records to omnifeed's own transactional producer, on a topic made as it makes them."""

    def __init__(self, path, chosen):
        settings = settings_of(path, chosen)
        topics = Topics(Clients(settings))
        self._topic, self._step = f"{settings.connector}.node.Person", settings.kafka.max_transaction_events
        topics.open_topics([self._topic])
        self._producer = Transactions(topics)._producer

    def send(self, records):
        producer, produce, topic = self._producer, self._producer.produce, self._topic
        for start in range(0, len(records), self._step):
            producer.begin_transaction()
            for key, value in records[start : start + self._step]:
                while True:
                    try:
                        produce(topic, value, key)
                        break
                    except BufferError:
                        producer.poll(0.001)
            producer.commit_transaction()
        return len(records)
