"""Reads an OmniGraph graph from its files.

`Graph` follows the `__manifest` dataset, and hands each of its versions to the decoder of that
version's storage format.
"""
