"""Incremental snapshots, which are published between live commits. Start at `snapshotter`.

The stream stays live, and its `incremental` value says what is left: first the deletes of the keys that only its topic
has, and then the rows after a key. Both go out in *chunks*. A chunk is a whole transaction at the partition's offset,
with its markers and its checkpoint in one step, so a crash leaves all of it or none.

Any commit can be read, so no watermarks are needed. Another thread reads a *pinned* commit, while the offset moves on.
Before a chunk is published, it is corrected by the net changes from the pin to the offset (`rows` and `deletes`). So it
holds what the table does at the last published commit, and cannot overwrite a newer change.

The pin is not stored. After a restart, a cleanup or a change of columns, the offset becomes the new pin.
"""
