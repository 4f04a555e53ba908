"""Has workers publish the middle of a snapshot in storage order, each shard with a transactional producer of its own.

The connector publishes the first batch and the last rows itself, so BEGIN comes first and `snapshot: "last"` last.

| Task          | In            | Does                                                                                     |
|---------------|---------------|------------------------------------------------------------------------------------------|
| `OpenShards`  | `coordinator` | Divides the rows that are left, reserves their numbers, and commits an open generation   |
| `AwaitShards` | `coordinator` | Keeps the workers busy with each `job`, and counts what they have committed              |
| `CloseShards` | `closing`     | Commits that the generation is closed, fences its producers, and stores what each has left |

Whatever goes wrong, in a worker or in the connector, the generation is closed before the stream does anything else.
A worker that had started its producer by then is fenced. One that starts it later reads the checkpoint, and leaves.
After a failure the shards' rows are checked against their progress, since a broker's crash can break a transaction.
"""
