"""What the connector makes of the transactions that Kafka has left open."""

from omnifeed.connector.sinks.kafka.hanging_transactions import find_leftovers


def uncommitted_partitions(topics):
    """The partitions whose open records were never committed."""
    return [leftover.place for leftover in find_leftovers(topics) if not leftover.committed]
