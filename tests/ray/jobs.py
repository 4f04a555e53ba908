"""Jobs for the tests, in a module that the nodes can import."""

import os
import signal
import time
from pathlib import Path


def own_pid(worker):
    return os.getpid()


def signal_itself(number, notes, worker):
    with open(notes, "a") as file:
        print(os.getpid(), file=file)
    os.kill(os.getpid(), number)
    signal.pause()


def sleep(seconds, worker):
    time.sleep(seconds)
    return os.getpid()


def environment(worker):
    return dict(os.environ), Path(os.environ["GOOGLE_APPLICATION_CREDENTIALS"]).read_text()


def fail_with_the_secrets(kind, worker):
    raise kind(f"{environment(worker)} {worker.settings.kafka.client}")


def msk_token(worker):
    from omnifeed.connector.sinks.kafka.msk_iam import MskIam

    return MskIam("us-east-1").client_settings()["oauth_cb"]("")[0]


def source_name(worker):
    return worker.settings.open_source().name
