"""How large each case is: in full, and under `--quick`, which only shows that a case runs."""

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Sizes:
    repeats: int = 3
    allowance: float = 15  # Seconds after which a slow side is not repeated again.
    rounds: int = 10  # Of one insert, one update and one delete.
    optimizes: int = 3
    live_rows: tuple[int, int] = (10_000, 200_000)
    table_rows: tuple[int, ...] = (10_000, 100_000, 1_000_000, 10_000_000)
    history_rows: int = 10_000
    history_commits: tuple[int, int] = (100, 10_000)
    optimize_every: int = 500
    backlog_commits: int = 5_000
    backlog_optimize_every: int = 100  # The engine's writes and its feed both slow down between optimizes.
    engine_polls: int = 5
    s3_commits: int = 50
    s3_rows: tuple[int, ...] = (1_000, 200_000)
    bulk_rows: int = 200_000
    snapshot_rows: int = 1_000_000
    vector_rows: int = 20_000
    worker_vectors: int = 100_000
    ray_vectors: int = 500_000
    wide_rows: int = 40_000
    latency_commits: int = 300
    memory_rows: int = 10_000_000
    memory_vectors: int = 1_000_000
    memory_blobs: int = 10_000
    streamed_rows: int = 400_000
    appends: int = 3_000
    long_values: int = 750  # Of 400 kB each.
    republished_vectors: int = 100_000
    loaded_rows: int = 2_000_000
    compared_rows: int = 1_000_000
    compared_vectors: int = 60_000
    gap_growth_rows: int = 10_000_000
    tables: int = 300
    sources: int = 500
    wide_tables: int = 2_000
    branches: int = 1_000
    branch_commits: int = 40
    branch_rows: int = 10_000_000
    passing_branches: int = 5_000
    idle_seconds: float = 10
    idle_polls: int = 100_000
    document_edges: int = 1_000_000
    dense: tuple[int, int, int] = (10_000, 1_000, 200_000)  # People, companies and edges.
    sparse: tuple[int, int, int] = (200_000, 100_000, 20_000)

    def repeated(self):
        """For a case whose turns vary much: a first one takes fresh memory, and a connection can take half a second."""
        return replace(self, repeats=3 * self.repeats, allowance=3 * self.allowance)

    def thorough(self):
        """For a case whose sides are quick, and close to each other."""
        return replace(self, repeats=3 * self.repeats, allowance=self.allowance / 10)


FULL = Sizes()
QUICK = Sizes(
    repeats=1,
    rounds=2,
    optimizes=1,
    live_rows=(100, 2_000),
    table_rows=(100, 1_000, 10_000),
    history_rows=200,
    history_commits=(4, 40),
    optimize_every=20,
    backlog_commits=40,
    backlog_optimize_every=20,
    engine_polls=2,
    s3_commits=5,
    s3_rows=(100,),
    bulk_rows=10_000,
    snapshot_rows=10_000,
    vector_rows=200,
    worker_vectors=5_000,
    ray_vectors=15_000,
    wide_rows=1_000,
    latency_commits=10,
    memory_rows=100_000,
    memory_vectors=10_000,
    memory_blobs=50,
    streamed_rows=40_000,
    appends=200,
    long_values=10,
    republished_vectors=500,
    loaded_rows=200_000,
    compared_rows=2_000,
    compared_vectors=200,
    gap_growth_rows=2_000,
    tables=20,
    sources=20,
    wide_tables=20,
    branches=20,
    branch_commits=3,
    branch_rows=20_000,
    passing_branches=60,
    idle_seconds=1,
    idle_polls=1_000,
    document_edges=2_000,
    dense=(100, 10, 2_000),
    sparse=(2_000, 1_000, 200),
)
