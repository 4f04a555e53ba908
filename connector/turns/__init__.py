"""Lets many partitions share one pipeline.

`fair_turns` decides which goes next, `holds` sets aside one that halts, and `quiet_tables` spares idle ones the polls.
"""
