"""Reads an OmniGraph graph from its files.

`Graph` follows the `__manifest` dataset, and `formats` hands each of its versions to the decoder of
that version's storage format: `format6`, `format7` (7 to 9) or `format14` (14 to 18). Only format 6
has been compared with the engine, so the others refuse whatever they do not expect.
"""
