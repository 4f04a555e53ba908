"""Each case takes a `Bench` and yields `Row`s."""

from benchmarks.cases.avro import avro_narrow, avro_vectors
from benchmarks.cases.branches import idle_branches, new_branch, passing_branches
from benchmarks.cases.bulk import catch_up, s3, stdout, vectors
from benchmarks.cases.comparing import gap_growth, gap_narrow, gap_vectors, verify
from benchmarks.cases.documents import document_commit, document_hub_memory, document_install
from benchmarks.cases.filters import filtered
from benchmarks.cases.folders import many_tables, many_tables_s3, many_wide_tables, turns
from benchmarks.cases.growth import (
    appends,
    dropped_column_memory,
    long_values_memory,
    many_columns,
    storage_order,
)
from benchmarks.cases.incremental import incremental
from benchmarks.cases.linear import allow_list, subscribe_many_tables
from benchmarks.cases.memory import blobs_memory, rows_memory, vectors_memory
from benchmarks.cases.plain import plain_delete
from benchmarks.cases.ray import ray
from benchmarks.cases.reading import views, wide
from benchmarks.cases.service import idle, kafka, kafka_600_bytes, kafka_memory, latency
from benchmarks.cases.small import history, log_start, one_row, s3_requests, scale
from benchmarks.cases.subscriber import (
    subscribe_bulk,
    subscribe_latency,
    subscribe_memory,
    subscribe_vectors_memory,
)
from benchmarks.cases.tenants import many_sources
from benchmarks.cases.workers import shards, workers


def _named(*cases):
    return {case.__name__.replace("_", "-"): case for case in cases}


# The sections of docs/performance.md.
SECTIONS = {
    "subscribe": _named(
        subscribe_bulk, subscribe_latency, subscribe_memory, subscribe_vectors_memory, subscribe_many_tables
    ),
    "avro": _named(avro_vectors, avro_narrow),
    "graphs": _named(
        *(one_row, scale, history, stdout, vectors, catch_up, s3, s3_requests, log_start, wide, views),
        *(document_commit, document_install, document_hub_memory),
        *(rows_memory, vectors_memory, blobs_memory, kafka, kafka_600_bytes, kafka_memory, latency, idle),
    ),
    "tables": _named(
        *(plain_delete, filtered, many_columns, turns, many_tables, many_tables_s3, many_wide_tables),
        *(storage_order, appends, long_values_memory, dropped_column_memory, allow_list),
    ),
    "sources": _named(many_sources),
    "comparing": _named(gap_narrow, gap_vectors, verify, gap_growth),
    "incremental": _named(incremental),
    "branches": _named(idle_branches, new_branch, passing_branches),
    "workers": _named(workers, shards, ray),
}
CASES = {name: case for cases in SECTIONS.values() for name, case in cases.items()}
