"""A subscriber that any release can run: `python subscriber.py` reads a request as JSON, and prints the answer.

It uses only the public API, and imports nothing from the tests, since a release's environment does not have them.
"""

import json
import sys
from pathlib import Path

from omnifeed.connector import subscribe


def events(batch):
    """One for each change, since a later release may cut the batches elsewhere."""
    rows = json.loads(json.dumps(batch.to_table().to_pylist(), default=str))
    return [[batch.type, "truncate"]] * batch.truncate + [[batch.type, row] for row in rows]


def resume(source, settings, kind, text, scratch):
    """The events that follow a `position`, or a `state` file with this text."""
    state = Path(scratch, "resumed.state")
    state.write_bytes(text.encode())
    given = {"state": state} if kind == "state" else {"position": text}
    with subscribe(source, follow=False, settings=settings, **given) as batches:
        return [event for batch in batches for event in events(batch)]


def follow(source, settings, scratch):
    """Reads to the head, and returns {moment: [kind, text]} for the first batch that has each kind of moment."""
    state, left = Path(scratch, "followed.state"), {}
    with subscribe(source, state=state, follow=False, settings=settings) as batches:
        for batch in batches:
            what = "a truncation" if batch.truncate else "rows"
            what += " at the end of a commit" if batch.ends_commit else " inside a commit"
            left.setdefault(f"before the ack of {what}", ["state", state.read_bytes().decode()])
            left.setdefault(f"with {what}", ["position", batch.position])
            batch.ack()
            left.setdefault(f"after the ack of {what}", ["state", state.read_bytes().decode()])
    return left | {"at the head": ["state", state.read_bytes().decode()]}


def answer(request):
    """Follows the source, and resumes from what that left behind, and from where the step before ended."""
    source, settings, scratch = request["source"], request["settings"], request["scratch"]
    state = Path(scratch, "followed.state")
    left = {"before this step": ["state", state.read_bytes().decode()]} if state.exists() else {}
    left |= follow(source, settings, scratch)
    return [
        {"moment": moment, "kind": kind, "text": text, "then": resume(source, settings, kind, text, scratch)}
        for moment, (kind, text) in left.items()
    ]


if __name__ == "__main__":
    json.dump(answer(json.load(sys.stdin)), sys.stdout)
