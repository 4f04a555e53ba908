"""How far a checkpoint is behind its source."""

from __future__ import annotations

from dataclasses import dataclass

from ..store.errors import Replaced
from ..store.model import Source
from .follow.checkpoint import Checkpoint


@dataclass(frozen=True)
class Lag:
    """`oldest` is when the oldest unpublished commit was made, in seconds since 1970."""

    commits: int
    oldest: float | None


def measure_lag(source: Source, checkpoint: Checkpoint) -> Lag:
    parts = source.parts()
    passed_over = {
        stream.line for stream in checkpoint.streams.values() if not stream.selected and not stream.gone
    }
    count, times = sum(name not in parts for name in checkpoint.lines), []
    for name, part in parts.items():
        line = checkpoint.lines.get(name)
        if line is None and name in passed_over:
            continue
        try:
            backlog = part.commits(line and line.commit)
        except Replaced:
            count += 1
        else:
            count += len(backlog)
            times += [commit.created_at / 1e6 for commit in backlog[:1]]
    return Lag(count, min(times, default=None))
