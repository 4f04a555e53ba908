"""From tables and selection rules to streams, columns and topic names. It only computes, and publishes nothing.

`rules` binds the rules and `validate` refuses those that match nothing. `views` does both for views,
whose two kinds are in `path_views` and `document_views`. `columns` compares two schemas, and `evolution` decides what
the difference means for a topic.
"""
