"""From tables and selection rules to streams, columns and topic names. It only computes, and publishes nothing.

Start at `describer`, which says what a stream is at one version of its table.

- What is published: `rules` binds the rules, `filters` the conditions, and `validate` refuses those that match nothing.
- What stays hidden: `evidence` follows a plain table's columns, and `unproven` halts where it cannot. `newcomers`
  carries rules to a copy of a table, and `inheritance` to a branch.
- Views: `views` binds them, and their two kinds are in `path_views` and `document_views`.
- Changes: `columns` compares two schemas, and `evolution` decides what the difference means for a topic.
- Where records go: `routes`, `topic_names`, `sharing` and `partitioning`.
"""
