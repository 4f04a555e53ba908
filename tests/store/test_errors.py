"""Every error can cross a process boundary, whatever its constructor takes."""

import importlib
import inspect
import pickle
import pkgutil

import pytest

from omnifeed import connector, feed, store
from omnifeed.store.errors import Halt, OmnifeedError, Reason
from omnifeed.store.remedies import Relayed, Remedy
from omnifeed.store.server.http import RequestRejected
from omnifeed.store.server.replies import ErrorReply


def subclasses(cls):
    return {cls}.union(*map(subclasses, cls.__subclasses__()))


def every_error_class():
    for package in (store, feed, connector):
        for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
            if not module.name.endswith("__main__"):
                importlib.import_module(module.name)
    return subclasses(OmnifeedError)


class Anything(int):
    """Stands in for any argument of a constructor: a number, text to format, or a value with attributes."""

    def __getattr__(self, name):
        if name.startswith("_"):
            raise AttributeError(name)
        return self

    def __reduce__(self):
        return int, (int(self),)


def example(cls):
    if cls.__init__ is Exception.__init__:
        return cls("a message")
    parameters = [p for p in inspect.signature(cls).parameters.values() if p.default is p.empty]
    remedy = Relayed("Try again.")
    known = {str: "text", "str": "text", Remedy: remedy, "Remedy": remedy}
    return cls(**{p.name: known.get(p.annotation, Anything(7)) for p in parameters})


def test_every_error_survives_pickling():
    classes = every_error_class()
    assert {"Halt", "Gap", "Refused", "SchemaMismatch", "Oversized"} <= {cls.__name__ for cls in classes}
    for cls in classes:
        error = example(cls)
        error.add_note("a note")
        copy = pickle.loads(pickle.dumps(error))
        assert (type(copy), str(copy), vars(copy)) == (cls, str(error), vars(error))


@pytest.mark.parametrize(
    "error", [Halt(Reason.LIMIT, "too large"), RequestRejected("too large", ErrorReply(413))]
)
def test_a_halt_keeps_its_reason(error):
    copy = pickle.loads(pickle.dumps(error))
    assert copy.reason is Reason.LIMIT and copy.args == ("too large",)
