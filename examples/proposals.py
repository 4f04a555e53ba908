"""Keeps a list of open proposals, with the rows that each would change, from a connector's topics alone.

    python examples/proposals.py localhost:9092 crm

The connector follows one graph, with `source.branches` and the `debezium` format. A proposal is a branch that has
changes that no merge has taken. The whole list is printed as a line of JSON whenever it changes.

Topics and partitions arrive in any order, so the records are kept, and the list is worked out from them. It is right
once the consumer has caught up. It knows nothing of merges from before the connector's `start`, nor of changes that
are older than the 14 days that the topics keep.
"""

import argparse
import json
import sys
import time
from collections import defaultdict
from typing import Any

from confluent_kafka import Consumer, KafkaException, TopicPartition

Record = dict[str, Any]


class Proposals:
    def __init__(self) -> None:
        self._lives: dict[str, list[Record]] = defaultdict(list)  # By branch, since it was last created.
        self._events: dict[str, list[Record]] = defaultdict(list)
        self._merges_of_main: set[str] = set()

    def add(self, topic: str, value: Record) -> None:
        """`topic` lacks the connector's name."""
        if topic == "branches":
            self._add_life(value)
        else:
            self._events[value["source"]["branch"]].append(value)

    def _add_life(self, life: Record) -> None:
        """These come in order, from one partition."""
        branch = life["branch"]
        if life["event"] == "created":
            self._lives[branch] = [life]
        elif life["event"] == "deleted":
            self._lives.pop(branch, None)
            self._events[branch] = published_after(self._events[branch], life)
        elif branch in self._lives:
            self._lives[branch].append(life)
        elif branch == "main":
            self._merges_of_main.add(life["commit_id"])

    def open(self) -> list[Record]:
        found = []
        for branch, (created, *merges) in sorted(self._lives.items()):
            # Earlier events are those of another branch that had this name.
            events = sorted(published_after(self._events[branch], created), key=seq)
            for merge in merges:
                events = not_taken(events, merge)
            if rows := self._net_changes(events):
                actors = sorted({event["source"]["actor"] for event in events} - {None})
                complete = all(life["complete"] for life in (created, *merges))
                found.append({"branch": branch, "actors": actors, "complete": complete, "rows": rows})
        return found

    def _net_changes(self, events: list[Record]) -> list[Record]:
        rows: dict[tuple[str, str, str], Record] = {}
        for event in events:
            source, before, after = event["source"], event["before"], event["after"]
            key = source["schema"], source["table"], (after or before)["id"]
            if source["commit_id"] not in self._merges_of_main:
                rows.setdefault(key, {"type": key[1], "id": key[2], "before": before})["after"] = after
            elif key in rows:  # What a branch takes from main is no part of its proposal.
                rows[key] |= {"before": with_change(rows[key]["before"], before, after), "after": after}
        return [row for _, row in sorted(rows.items()) if row["before"] != row["after"]]


def seq(event: Record) -> int:
    return event["source"]["seq"]


def published_after(events: list[Record], life: Record) -> list[Record]:
    return [event for event in events if seq(event) > life["event_seq"]]


def not_taken(events: list[Record], merge: Record) -> list[Record]:
    """A branch can go on after the commit that a merge takes, even before the merge is published."""
    taken = merge["merged_parent_commit_id"]
    for at, event in enumerate(events):
        if event["source"]["parent_commit_id"] == taken:
            return events[at:]
    own = [at for at, event in enumerate(events) if event["source"]["commit_id"] == taken]
    return events[own[-1] + 1 :] if own else published_after(events, merge)


def with_change(row: Record | None, before: Record | None, after: Record | None) -> Record | None:
    if not (row and before and after):
        return after
    return row | {name: value for name, value in after.items() if before.get(name) != value}


def assign_new(consumer: Consumer, name: str) -> None:
    """A type gets its topic when a branch first changes it."""
    assigned = {(each.topic, each.partition) for each in consumer.assignment()}
    for topic, about in consumer.list_topics(timeout=30).topics.items():
        if topic == f"{name}.branches" or topic.startswith((f"{name}.branch.node.", f"{name}.branch.edge.")):
            new = [part for part in about.partitions if (topic, part) not in assigned]
            consumer.incremental_assign([TopicPartition(topic, part) for part in new])


def follow(consumer: Consumer, name: str) -> None:
    proposals, looked, shown = Proposals(), float("-inf"), None
    while True:
        if time.monotonic() - looked > 2:
            assign_new(consumer, name)
            looked = time.monotonic()
        messages = consumer.consume(1000, 0.2)
        for message in messages:
            if error := message.error():
                print(error.str(), file=sys.stderr)
            elif value := message.value():  # A tombstone only repeats the delete before it.
                proposals.add(message.topic().removeprefix(f"{name}."), json.loads(value))
        if messages and (listed := proposals.open()) != shown:
            print(json.dumps(shown := listed), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description="List the open proposals of a graph.")
    parser.add_argument("brokers")
    parser.add_argument("name", help="the connector's name")
    arguments = parser.parse_args()
    settings = {
        "bootstrap.servers": arguments.brokers,
        "group.id": f"{arguments.name}.proposals",  # The client insists on one. It is never joined.
        "isolation.level": "read_committed",
        "enable.auto.commit": False,
        "auto.offset.reset": "earliest",
    }
    try:
        follow(Consumer(settings), arguments.name)
    except KafkaException as error:
        sys.exit(f"Cannot read from {arguments.brokers}: {error.args[0].str()}. Start again to go on.")
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__":
    main()
