"""Makes a topic equal to its table again, where no diff can. Start at `recovery`, which handles every gap.

`policy` decides what `on_gap` makes of a gap. `comparison` is the one way to compare a topic with its table, for gaps,
reconciling and `verify` alike, and `corrections` publishes what it finds.
"""
