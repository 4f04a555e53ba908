"""Makes a topic equal to its table again, where no diff can. Start at `recovery`, which handles every gap.

`policy` decides which remedy a gap gets. `comparison` is the one way to compare a topic with its table, for gaps,
reconciling and `verify` alike, and `corrections` publishes what it finds. `comparer` explains its steps.
"""
