"""Puts the records of a checkpoint topic together, without the product's code."""

import json


class Checkpoints:
    """`all` has each whole checkpoint so far, laid out as in format 1. `open` is the first open transaction."""

    def __init__(self, records=()):
        self._parts, self.all = {}, []
        for key, value in records:
            self.add(key, value)

    def add(self, key, value):
        key = key.decode() if isinstance(key, bytes) else key
        if key != "checkpoint":
            self._parts[key] = value and {k: v for k, v in json.loads(value).items() if k != "format_version"}
            return
        whole = json.loads(value)
        if whole.pop("checksum", None) is not None:
            whole |= self._parts["rules"] | {
                "lines": self._named("position:"),
                "streams": self._named("stream:"),
            }
        if "open" not in whole:  # After format 1, each line has its own.
            opened = [line["open"] | {"line": name} for name, line in whole["lines"].items() if line["open"]]
            lines = {
                name: {k: v for k, v in line.items() if k != "open"} for name, line in whole["lines"].items()
            }
            whole |= {"lines": lines, "open": next(iter(opened), None)}
        self.all.append(whole)

    def _named(self, prefix):
        return {key.removeprefix(prefix): v for key, v in self._parts.items() if v and key.startswith(prefix)}
