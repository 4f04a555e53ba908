"""Keeps the pipeline running. Start at `runner.py`, which every command drives the pipeline with.

A `target` is where a runner publishes: a sink at hand, or `kafka_target`, where `ownership` decides which instance may.
`service` is the runner of `omnifeed run`, and `standalone` that of a sink of one's own. `scheduler` calls those on time.
`health` and `lag` tell the outside how it is going.
"""
