"""A graph's branches: Lance branches of its manifest."""

import re

from ..model import MAIN
from ..storage import Storage
from ..tables.refs import Ref, read_ref, ref_names

_HIDDEN = ("__schema_apply_lock__",)
_SUFFIX = re.compile(r"\.[0-7][0-9A-HJKMNP-TV-Z]{25}$")


def live_branches(storage: Storage, manifest_root: str, only: str | None = None) -> dict[str, Ref]:
    """The branches other than main, by name. Later releases add a ULID to the name of the ref."""
    branches: dict[str, Ref] = {}
    for ref_name in ref_names(storage, manifest_root):
        name = _SUFFIX.sub("", ref_name)
        if name in _HIDDEN or name == MAIN or only not in (None, name):
            continue
        if ref := read_ref(storage, manifest_root, ref_name):
            branches[name] = ref
    return branches
