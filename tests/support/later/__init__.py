"""Rewrites a recorded graph into a later storage format, so that the engine's answers still apply.

No release that writes those formats can run here. The files are real Lance datasets with real
detached commits, laid out as OmniGraph's source describes: they test that description, not the engine.

    graph = Rewritten(recording, path, format=18).play()
    assert read(graph.path) == graph.changes("main")
"""

from tests.support.later.graph import Rewritten

__all__ = ["Rewritten"]
