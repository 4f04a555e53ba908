"""What the checkpoint holds of a followed branch, besides its offset and the streams that it has changed."""

from dataclasses import dataclass

from ...store.model import Commit

#: A merge names the commit that it took from its source, and that is nearly always one of the latest.
REMEMBERED_COMMITS = 8


@dataclass(frozen=True)
class Branch:
    id: str  # Another branch of the same name has another.
    seq: int  # That of its `created` record.
    complete: bool = True  # False once one of its commits could not be published.
    recent: tuple[str, ...] = ()  # The ids of its own latest commits, the newest last.
    merged: str | None = None  # The last of its commits that a merge has taken.
    head: int = 0  # The version of the newest commit that it is known to have had.


@dataclass(frozen=True)
class Merge:
    """A merge whose record waits until its source has been published as far as the commit that it took."""

    source: str  # A partition, as `target` is.
    branch_id: str | None
    target: str
    commit: Commit
    version: int  # Of the commit that it took.
