"""Lets many partitions share one pipeline.

`fair_turns` decides which goes next, `holds` sets aside one that halts, and `backoff` says when to try again. `watcher`
hears which partitions have changed, and with that `quiet_tables` spares the others the polls.
"""
