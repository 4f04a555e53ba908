"""Reads rows from the source, with the masks and hashes applied. It changes no state.

A `reads.Read` says what to read, and `scanner` reads it. `cursors` keep a scan open between two batches, and
`prefetcher` starts on the coming commits. `redact` replaces hidden values, and `withholding` keeps them out of errors.
"""
