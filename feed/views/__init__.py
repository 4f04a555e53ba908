"""Views: joins of a graph's types, kept up to date with no stored state. Start at `reading`.

A path view has a row for each walk along a path. `plan` describes its delta join. `paths` runs that to find the rows
that a commit may have changed, and `rows` reads those from both snapshots. Both look rows up through `inputs`.

A document view has a row for each node of one type. `document_plan` describes it, and `documents` builds the
documents that a commit may have changed. `hops` finds a node's neighbours, and `includes` makes a field of them.
"""
