"""Runs omnifeed and its peers side by side: `python -m benchmarks`.

docs/performance.md has the results, and each case's docstring its method. In a throughput case each side runs
three times, or fewer once it has used 15 seconds. `vectors`, `log-start`, `subscribe-bulk` and `kafka` allow
three times as many runs, and three times as long. A case fails if a side reports another number of changes
than was written.

Keys are scattered like hashes, so the data does not start out sorted. OmniGraph itself writes each graph on
which it is a peer, and a generator writes the others in storage format 6. A stored graph is played as if it
were live by revealing its manifests one at a time. omnifeed's modules are compiled first, as pip does.
"""
