"""What the connector knows, as frozen values.

`checkpoint` is the part that survives a restart, and `codec` stores it. `phases` has a stream's states and transitions
in one table. `updates` names all that can happen, and `advance` is the one function that makes the next state of it.
`commands` is how `pauses` and requests reach a pipeline.
"""
