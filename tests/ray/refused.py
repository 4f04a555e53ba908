"""Stands in for the driver of a cluster that refuses its token. It opens no connection."""

import os

from omnifeed.connector.workers.channel import to_parent

if __name__ == "__main__":
    channel = to_parent()
    channel.receive()
    channel.send((None, f"ConnectionError: {os.environ['RAY_AUTH_MODE']} {os.environ['RAY_AUTH_TOKEN']}"))
