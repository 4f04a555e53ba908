"""Mirrors a connector's `debezium` topics into SQLite, one whole commit at a time.

    python examples/to_sqlite.py localhost:9092 crm crm.db

A commit's events are spread over many partitions, and arrive in any order. They wait in `pending`
until the commit's END marker has come and the count in it is reached. Offsets are kept in the same
database, so the program can be killed at any moment.
"""

import argparse
import json
import sqlite3
import sys
import time

from confluent_kafka import Consumer, KafkaError, KafkaException, Message, TopicPartition

SCHEMA = """
PRAGMA journal_mode = WAL;
CREATE TABLE IF NOT EXISTS entities (stream TEXT, key TEXT, image TEXT, PRIMARY KEY (stream, key));
CREATE TABLE IF NOT EXISTS commits (position INTEGER PRIMARY KEY, id TEXT, events INTEGER, applied INTEGER);
CREATE INDEX IF NOT EXISTS unapplied ON commits (position) WHERE NOT applied;
CREATE TABLE IF NOT EXISTS pending (id TEXT, seq INTEGER, stream TEXT, key TEXT, image TEXT, PRIMARY KEY (id, seq));
CREATE TABLE IF NOT EXISTS offsets (topic TEXT, part INTEGER, next INTEGER, PRIMARY KEY (topic, part));
"""
STREAMS = ("node", "edge", "table", "view", "transaction")
OLDEST = """SELECT position, id, events, (SELECT count(*) FROM pending WHERE pending.id = commits.id)
            FROM commits WHERE NOT applied ORDER BY position LIMIT 1"""


def stage(db: sqlite3.Connection, message: Message) -> None:
    topic, offset = message.topic(), message.offset()
    stream, value = topic.split(".", 1)[1], json.loads(message.value() or "null")
    if stream == "transaction":
        if value["status"] == "END":
            db.execute("INSERT INTO commits VALUES (?, ?, ?, 0)", (offset, value["id"], value["event_count"]))
    elif value:  # A tombstone only repeats the delete before it, and is not counted.
        if not {"after", "source", "transaction"} <= value.keys():
            sys.exit(f"{topic} is not in the debezium format. Name a connector that has `format: debezium`.")
        image = value["after"] and json.dumps(value["after"])
        row = (value["transaction"]["id"], value["source"]["seq"], stream, message.key().decode(), image)
        db.execute("INSERT INTO pending VALUES (?, ?, ?, ?, ?)", row)
    db.execute("REPLACE INTO offsets VALUES (?, ?, ?)", (topic, message.partition(), offset + 1))


def apply_complete(db: sqlite3.Connection) -> str | None:
    """Applies commits in the order of their markers. Says what the next one lacks, if there is one."""
    while oldest := db.execute(OLDEST).fetchone():
        position, id, expected, arrived = oldest
        if arrived < expected:
            return f"Waiting for {expected - arrived} of the {expected} events of {id}."
        events = db.execute("SELECT stream, key, image FROM pending WHERE id = ? ORDER BY seq", (id,))
        for stream, key, image in events:
            if image is None:
                db.execute("DELETE FROM entities WHERE stream = ? AND key = ?", (stream, key))
            else:
                db.execute("REPLACE INTO entities VALUES (?, ?, ?)", (stream, key, image))
        db.execute("DELETE FROM pending WHERE id = ?", (id,))
        db.execute("UPDATE commits SET applied = 1 WHERE position = ?", (position,))
    return None


def assign_new(db: sqlite3.Connection, consumer: Consumer, name: str) -> None:
    """A new type brings a new topic."""
    assigned = {(each.topic, each.partition) for each in consumer.assignment()}
    stored = {(topic, part): next for topic, part, next in db.execute("SELECT * FROM offsets")}
    for topic, about in consumer.list_topics(timeout=30).topics.items():
        if topic.startswith(f"{name}.") and topic.split(".")[1] in STREAMS:
            new = [(topic, part) for part in about.partitions if (topic, part) not in assigned]
            consumer.incremental_assign([TopicPartition(*place, stored.get(place, 0)) for place in new])


def mirror(db: sqlite3.Connection, consumer: Consumer, name: str) -> None:
    looked, said = float("-inf"), None
    while True:
        if time.monotonic() - looked > 2:
            assign_new(db, consumer, name)
            looked = time.monotonic()
        messages = consumer.consume(1000, 0.2)
        with db:  # One SQLite transaction: its readers never see part of a commit.
            for message in messages:
                if (error := message.error()) is None:
                    stage(db, message)
                elif error.code() == KafkaError._AUTO_OFFSET_RESET:
                    sys.exit(f"Kafka has deleted records of {message.topic()} that were not read.")
                else:
                    print(error.str(), file=sys.stderr)
            waiting = apply_complete(db)
        if not messages and waiting and waiting != said:
            print(said := waiting, file=sys.stderr)


def main() -> None:
    parser = argparse.ArgumentParser(description="Mirror a connector's topics into SQLite.")
    parser.add_argument("brokers")
    parser.add_argument("name", help="the connector's name")
    parser.add_argument("database")
    arguments = parser.parse_args()
    db = sqlite3.connect(arguments.database)
    db.executescript(SCHEMA)
    settings = {
        "bootstrap.servers": arguments.brokers,
        "group.id": f"{arguments.name}.sqlite",  # The client insists on one. It is never joined.
        "isolation.level": "read_committed",
        "enable.auto.commit": False,
        "auto.offset.reset": "error",
    }
    try:
        mirror(db, Consumer(settings), arguments.name)
    except KafkaException as error:
        sys.exit(f"Cannot read from {arguments.brokers}: {error.args[0].str()}. Start again to go on.")
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__":
    main()
