"""The failures of Kafka after which the connector tries again."""

from ....store.errors import Unreachable


class KafkaUnreachable(Unreachable):
    """The brokers did not answer, or left the outcome in doubt."""

    may_be_one_source = False


class Fenced(KafkaUnreachable):
    """Another producer has the transactional id, or the transaction expired."""
