"""Where changes go: settings, record formats, the Kafka publisher, metrics and the command line.

It is used through the `omnifeed` command and has no public Python names.
"""
