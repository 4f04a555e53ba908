"""`subscribe`: the pipeline as an iterator of Arrow batches, for a consumer in this process.

`subscription` drives a runner from the consumer's thread, `batch` is what it yields, and `acks` decides what the
state file holds. `arguments` checks the call. The sink between them is `sinks/subscriber.py`, or
`read_back` for a consumer that can show its rows.
"""
