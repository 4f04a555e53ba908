"""A source's URI with a `*` in it."""

from __future__ import annotations

from dataclasses import dataclass

from ..errors import UsageError

_SUFFIXES = (".omni", ".lance")
_NEVER_SOURCES = ("lost+found", "__manifest")


@dataclass(frozen=True)
class Pattern:
    """`parent/before*after/inside`. `inside` is empty, or starts with a slash."""

    parent: str
    before: str
    after: str
    inside: str

    @classmethod
    def of(cls, root: str) -> Pattern:
        """`root` is normalized, and has a `*`."""
        head, _, tail = root.partition("*")
        if "*" in tail:
            raise UsageError(
                "source.uri can have only one `*`, since what it matches is a source's name. "
                "Write out the others, and run a connector for each."
            )
        parent, _, before = head.rpartition("/")
        if parent.endswith(":/"):
            raise UsageError(
                "A `*` in source.uri cannot stand for a bucket or a host. Write that out, as in s3://lake/tenants/*."
            )
        after, slash, inside = tail.partition("/")
        return cls(parent, before, after, slash + inside)

    def name_of(self, entry: str) -> str | None:
        """The name of the source in an entry of `parent`. None if the entry does not match."""
        is_hidden = entry.startswith(".") and not self.before  # As in a shell.
        if is_hidden or entry in _NEVER_SOURCES:
            return None
        if not (entry.startswith(self.before) and entry.endswith(self.after)):
            return None
        name = entry[len(self.before) : len(entry) - len(self.after)]
        stem, dot, suffix = name.rpartition(".")
        if stem and (dot + suffix).lower() in _SUFFIXES:
            return stem
        return name or None

    def name_at(self, root: str) -> str | None:
        """The name of the source at a normalized path or URI. None if that does not match."""
        if not (root.startswith(f"{self.parent}/") and root.endswith(self.inside)):
            return None
        entry = root.removeprefix(f"{self.parent}/").removesuffix(self.inside)
        return None if "/" in entry else self.name_of(entry)
