"""Where two Lance branches part. They are never merged, so their refs form a tree."""

from ..errors import Gap
from ..lance.refs import read_ref
from ..model import MAIN, Commit
from ..storage import Storage


def copies_of_merge_base(storage: Storage, old: Commit, new: Commit) -> tuple[int, list[str]]:
    """The number of the newest version that both commits come from, and the branches that had that version.

    A branch begins with a copy of its parent's version, which can outlast the original.
    """
    of_old, of_new = _inherited(storage, old), _inherited(storage, new)
    common = next(branch for branch in of_new if branch in of_old)
    number = min(of_old[common], of_new[common])
    branches = [common]
    for path in (of_new, of_old):
        children = list(path)[: list(path).index(common)]
        if children and path[common] == number:
            branches.append(children[-1])
    return number, branches


def _inherited(storage: Storage, commit: Commit) -> dict[str, int]:
    """From the commit's branch up to main, the last version of each that is in its history."""
    branch, versions = commit.branch, {commit.branch: commit.version}
    while branch != MAIN:
        ref = read_ref(storage, storage.root, branch)
        if ref is None or ref.parent in versions:
            raise Gap(f"The branch {branch} was deleted, so where {commit.branch} comes from is not known.")
        branch = ref.parent
        versions[branch] = ref.parent_version
    return versions
