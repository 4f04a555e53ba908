"""Follows the branches that `source.branches` names, each as a partition beside its trunk. Start at `follower.py`.

A branch starts at its fork, and its topics are logs: they get no snapshot, and are never compared with a table.
`lives` publishes that it was created or deleted, `merges` that it was merged, and `changes` its commits.
"""
