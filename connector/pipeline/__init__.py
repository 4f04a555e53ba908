"""Takes a source from its checkpoint to its head, and hands the changes to a sink. Start at `pipeline.py`.

`poller` asks the source what is new, and `planner` chooses the next of the `tasks`. `commits`, `snapshotting` and
`partitions` carry those out, with `schemas` and `topics` to keep the streams in step with their tables. `history` and
`reset` serve the commands that look back or move the checkpoint. The `context` that all these share is private.
"""
