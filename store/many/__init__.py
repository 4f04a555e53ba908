"""Many sources under one `*`, as one source. Start at `sources.py`.

`pattern.py` reads the `*`, and `finders.py` lists and opens what it matches.
"""
