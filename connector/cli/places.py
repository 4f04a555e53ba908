"""What `pause` and `resume` share: from the names that an operator gives to sources and tables."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import PurePosixPath

from ...store.address import Address, address_of
from ...store.errors import OmnifeedError, UsageError
from ...store.model import WHOLE
from ..ops.pausing import read_pauses
from ..settings.model import Settings
from ..sinks.kafka.checkpoints import require_checkpoint
from ..sinks.kafka.topics import Topics
from ..state.checkpoint import Checkpoint
from .one_of_many import listed
from .options import called


def places_called(settings: Settings, topics: Topics, names: Sequence[str]) -> list[str]:
    """Without a name, the connector. The source is read only for a name that the connector does not know yet."""
    checkpoint = require_checkpoint(topics)
    known = _by_name([*checkpoint.trunk_offsets, *read_pauses(topics).places])
    names = [*_named_by_path(settings.source.uri or "", known, checkpoint), *names]
    if not names:
        return [WHOLE]
    if settings.source.uri and not all(called(name.rstrip("/"), known) for name in names):
        with suppress(OmnifeedError):
            known |= _by_name(settings.open_source().partitions())
    return list(dict.fromkeys(place for name in names for place in _called(name, known, checkpoint)))


def described(settings: Settings, places: Sequence[str]) -> str:
    return ", ".join(str(address_of(place)) or f"the connector {settings.connector}" for place in places)


def _named_by_path(uri: str, known: dict[str, str], checkpoint: Checkpoint) -> list[str]:
    """`acme/orders` and `db/orders.lance` are taken for SOURCE, and must not pause the whole connector."""
    path = PurePosixPath(uri)
    is_own_source = "*" in uri or path.name == PurePosixPath(checkpoint.location or "").name
    if not (uri and known) or is_own_source:
        return []
    if called(str(path), known):
        return [str(path)]
    if path.suffix.lower() in (".lance", ".omni"):
        return [path.stem]
    return [path.name] if checkpoint.source.is_of_many else []


def _by_name(partitions: Iterable[str]) -> dict[str, str]:
    addresses = [address_of(name) for name in partitions]
    addresses += [Address(address.source) for address in addresses]
    return {str(address): address.name for address in addresses if address.name != WHOLE}


def _called(name: str, known: dict[str, str], checkpoint: Checkpoint) -> list[str]:
    if found := called(name.rstrip("/"), known):
        return [known[each] for each in found]
    streams = checkpoint.trunk_streams.values()
    tables = [
        s.partition for s in streams if s.topic and s.topic.name == name and address_of(s.partition).table
    ]
    if tables:
        return tables
    if not known:
        raise UsageError(
            f"The connector follows one history, whose commits stay whole, so {name!r} cannot be paused or resumed "
            "alone. Leave out the name."
        )
    raise UsageError(f"The connector follows no source or table {name!r}. Choose from: {listed(known)}.")
