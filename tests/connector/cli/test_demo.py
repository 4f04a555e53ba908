"""`omnifeed demo`."""

import re

import pytest

from tests.support.cli import omnifeed


@pytest.mark.slow
def test_the_demo_shows_a_branch_that_is_made_written_and_merged():
    shown = omnifeed("demo").stdout
    assert re.search(r"update +Person +ada +age: ", shown)
    steps = [
        "The branch agent/80 was created",
        "agent-80 wrote on agent/80",
        r"insert +Person +new-p16",
        r"A merge brought these to main \(6 changes\)",
        "The branch agent/80 was merged into main",
        "The branch agent/80 was deleted",
    ]
    assert re.search(".*".join(steps), shown, re.DOTALL), shown
