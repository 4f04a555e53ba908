"""`omnifeed resnapshot`."""

from collections.abc import Callable, Mapping, Sequence

import click

from ...store.address import address_of
from ...store.errors import UsageError
from ..ops.requests import have_done
from ..ops.resnapshot import refill_deleted_topics, require_usable_condition
from ..settings.model import Settings
from ..sinks.kafka.checkpoints import require_checkpoint
from ..sinks.kafka.clients import Clients
from ..sinks.kafka.topics import Topics
from ..state.checkpoint import Stream
from ..state.phases import Trigger
from .one_of_many import listed, naming_sources
from .options import called, leading_source, with_settings
from .output import print_text


@click.command("resnapshot")
@leading_source("[SOURCE] [TYPE]...")
@click.option(
    "--where", metavar="SQL", help="Only the rows of TYPE that match. Live commits go on meanwhile."
)
@naming_sources
@with_settings()
def command(settings: Settings, names: tuple[str, ...], where: str | None) -> None:
    """Publish the current rows again, and delete the keys that the source no longer has.

    Name types, views or their topics to limit it to those, or one of many sources, as NAME or NAME/TYPE.
    If a connector is running, it does the work.
    A topic that was deleted is made and filled again.
    """
    if where is not None and not names:
        raise UsageError(
            "--where needs a type. Name it, as in `omnifeed resnapshot Person --where 'age > 30'`."
        )
    topics = Topics(Clients(settings))
    checkpoint = require_checkpoint(topics)
    streams = {id: stream for id, stream in checkpoint.trunk_streams.items() if stream.selected}
    chosen = _chosen(names, streams)
    if where is not None:
        where = where.removeprefix("\ufeff").strip()
        require_usable_condition(settings, checkpoint, chosen, where)
    if refilled := refill_deleted_topics(settings, topics, checkpoint, chosen):
        print_text(f"Published again: {_names(refilled, streams)}.")
    if rest := [id for id in chosen if id not in refilled]:
        _ask(settings, topics, rest, _names(rest, streams), where)


def _ask(settings: Settings, topics: Topics, ids: list[str], names: str, where: str | None) -> None:
    if where is None:
        done = have_done(settings, topics, Trigger.RESNAPSHOT_ASKED, ids)
    else:
        done = have_done(settings, topics, Trigger.SOME_ROWS_ASKED, ids, where)
        names = f"the matching rows of {names}"
    print_text(f"{'Published again' if done else 'Requested'}: {names}.")


def _chosen(names: Sequence[str], streams: Mapping[str, Stream]) -> list[str]:
    chosen = [id for name in names for id in _called(name, streams)]
    return list(dict.fromkeys(chosen or streams))


def _called(name: str, streams: Mapping[str, Stream]) -> list[str]:
    by_name = _spelled(name.rstrip("/"), streams, _source_of) or _spelled(name, streams, _whole_name)
    by_name = by_name or _spelled(name, streams, lambda stream: stream.name)
    by_topic = [id for id, stream in streams.items() if stream.topic and stream.topic.name == name]
    if not (by_name or by_topic):
        raise UsageError(
            f"The connector publishes no {name!r}. Choose from: {_names(list(streams), streams)}."
        )
    return by_name or by_topic


def _names(ids: Sequence[str], streams: Mapping[str, Stream]) -> str:
    names = {_whole_name(streams[id]) for id in ids}
    return listed(names) if any(map(_source_of, streams.values())) else ", ".join(sorted(names))


def _spelled(name: str, streams: Mapping[str, Stream], spell: Callable[[Stream], str]) -> list[str]:
    alike = called(name, set(filter(None, map(spell, streams.values()))))
    return [id for id, stream in streams.items() if spell(stream) in alike]


def _source_of(stream: Stream) -> str:
    return address_of(stream.partition).source or ""


def _whole_name(stream: Stream) -> str:
    return "/".join(filter(None, (_source_of(stream), stream.name)))
