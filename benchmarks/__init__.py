"""Runs omnifeed and its peers side by side: `python -m benchmarks`. docs/performance.md has the method."""
