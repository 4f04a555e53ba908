"""`debezium-avro` against `debezium`, on the same commits to a plain table."""

from collections import defaultdict
from contextlib import ExitStack, contextmanager

import lance

from benchmarks import people
from benchmarks.cases.service import count_events
from benchmarks.product import running, serving
from benchmarks.results import Row
from benchmarks.timing import Figures, expect, rates, rotated, timed
from tests.support.registry import StandInRegistry

AVRO, JSON = "debezium-avro", "debezium"
_PEER = "`format: debezium`"


@contextmanager
def _formats():
    """Each format's settings. The registry is asked only during the warm-up, so a stand-in will do."""
    with StandInRegistry() as registry:
        yield {
            AVRO: {"source.key": ["id"], "format": AVRO, "schema_registry.url": registry.url},
            JSON: {"source.key": ["id"], "format": JSON},
        }


def avro_vectors(bench):
    """Rows with vectors into Kafka, as Avro and as JSON.

    Two running connectors, one with `format: debezium-avro`, follow the same plain table. Times each one's
    poll after an append of 20,000 wide rows, until Kafka has committed them, six times after a warm-up. The
    registry is a stand-in, which is asked only during the warm-up.
    """
    rate = _into_kafka(bench, bench.sizes.vector_rows, "embedding")
    work = f"Avro rows with a {people.DIMENSIONS}-float vector into Kafka"
    yield Row(work, "rows/s", rate[AVRO], _PEER, rate[JSON], at_least=3, control=rate.spreads[AVRO])


def avro_narrow(bench):
    """Narrow rows into Kafka, and one-row commits, as Avro and as JSON.

    Measured as `avro-vectors` is, with appends of 200,000 narrow rows. One-row commits are timed as in
    `one-row`, 30 of each kind on 10,000 rows.
    """
    rate = _into_kafka(bench, bench.sizes.bulk_rows)
    yield Row(
        "Narrow Avro rows into Kafka",
        "rows/s",
        rate[AVRO],
        _PEER,
        rate[JSON],
        at_least=1,
        control=rate.spreads[AVRO],
    )
    for kind, ms in _one_row(bench).items():
        yield Row(
            f"One-row {kind} as Avro", "ms", ms[AVRO], _PEER, ms[JSON], at_most=1.2, control=ms.spreads[AVRO]
        )


def _into_kafka(bench, rows, extra=None):
    """Rows a second, by format. Two running services publish each append, and the first append is not timed."""
    path, turns, seconds = bench.folder() / "t.lance", 2 * bench.sizes.repeats + 1, defaultdict(list)
    lance.write_dataset(people.rows([0], extra=extra)[:0], path)
    with _formats() as formats, ExitStack() as stack:
        chosen = {name: stack.enter_context(bench.connector()) | own for name, own in formats.items()}
        polls = {name: stack.enter_context(serving(path, own))[1] for name, own in chosen.items()}
        for poll in polls.values():
            poll()
        for turn in range(turns):
            lance.write_dataset(
                people.rows(range(turn * rows, (turn + 1) * rows), extra=extra), path, mode="append"
            )
            for name, poll in rotated(polls.items(), turn):
                expect(name, (sample := timed(poll)).changes, rows)
                seconds[name].append(sample.seconds)
        for name, own in chosen.items():
            expect(f"The topic of {name}", count_events(own, "table.t"), turns * rows)
    return rates(_after_warm_up(seconds), rows)


def _one_row(bench):
    """Median milliseconds up to the encoded record, by kind and format. Kafka's commit would hide the difference."""
    sizes, times = bench.sizes, defaultdict(lambda: defaultdict(list))
    table = lance.write_dataset(people.rows(range(sizes.history_rows)), bench.folder() / "t.lance")
    writes = {
        "insert": lambda turn: table.insert(people.rows([sizes.history_rows + turn])),
        "update": lambda turn: table.update({"age": "age + 1"}, f"id = '{people.key(turn)}'"),
        "delete": lambda turn: table.delete(f"id = '{people.key(turn)}'"),
    }
    with _formats() as formats:
        connectors = {name: running(table.uri, **own) for name, own in formats.items()}
        for turn in range(sizes.rounds * sizes.repeats + 1):
            for kind, write in writes.items():
                write(turn)
                for name, connector in rotated(connectors.items(), turn):
                    expect(name, (sample := timed(connector.poll)).changes, 1)
                    times[kind][name].append(sample.seconds * 1000)
    return {kind: _after_warm_up(sides) for kind, sides in times.items()}


def _after_warm_up(times):
    return Figures.medians_of({name: each[1:] for name, each in times.items()})
