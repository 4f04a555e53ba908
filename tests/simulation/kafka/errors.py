"""Failures in the form that `confluent_kafka` raises them."""

from confluent_kafka import KafkaError, KafkaException


def failure(code: int, text: str | None = None, **flags: bool) -> KafkaException:
    """`flags` are `fatal`, `retriable` and `txn_requires_abort`."""
    return KafkaException(KafkaError(code, text or KafkaError(code).str(), **flags))


def fenced() -> KafkaException:
    return failure(KafkaError._FENCED, "This instance has been fenced by a newer instance", fatal=True)


def timed_out() -> KafkaException:
    return failure(KafkaError._TIMED_OUT, retriable=True)
