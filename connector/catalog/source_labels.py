"""What stands for `{source}` in the names of a source's topics."""

import hashlib
import re

_LONGEST = 80
_DIGEST = 8
#: No source's label is longer.
LONGEST_LABEL = _LONGEST + 1 + _DIGEST


def label_of(source: str) -> str:
    """The name itself if Kafka accepts it. `branch` would put a source's topics among those of the branches."""
    is_legal = re.fullmatch(rf"[A-Za-z0-9_.-]{{1,{_LONGEST}}}", source) is not None
    is_own = source.lower().partition(".")[0] == "branch"
    return source if is_legal and not is_own else suffixed(source)


def suffixed(source: str) -> str:
    """A label that no other source has."""
    digest = hashlib.sha256(source.encode()).hexdigest()[:_DIGEST]
    return f"{re.sub(r'[^A-Za-z0-9_-]', '_', source)[:_LONGEST]}-{digest}"
