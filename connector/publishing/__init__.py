"""Turns batches of rows into steps for the sink. Start at `batches.publish_batch`.

`sequencer` numbers the events, and keeps them in step with the state. `bad_rows` leaves out the rows that `screening`
finds to be unpublishable.
"""
