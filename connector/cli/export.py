"""`omnifeed export`."""

from contextlib import closing
from functools import partial

import click
import pyarrow as pa

from ...feed.emit import Emit
from ...feed.text import Part, concat
from ...store.errors import only_looking
from ...store.model import Commit, Kind, Partition, Source
from ...store.times import parse_time
from ..formats.json_encoder import EngineJsonEncoder, literal
from ..ops.browse import explaining_gaps, histories
from ..settings.model import Settings
from ..sinks.stdout import enlarge_pipe, write_lines
from ..state.checkpoint import Stream
from ..telemetry.metrics import Metrics
from ..workers.encoding import job_on
from ..workers.pool import Workers
from ..workers.worker import Worker
from .options import at_option, optional_source, require_random_access, with_settings
from .views import only_view, view_option

_ENCODER = EngineJsonEncoder()


@click.command("export")
@optional_source
@at_option
@view_option
@with_settings(needs_key=False)
@explaining_gaps()
@only_looking()
def command(settings: Settings, at: str | None, view: str | None) -> None:
    """Print every entity of SOURCE, as the lines that `omnigraph load` takes."""
    if at is not None:
        require_random_access(settings, "export --at")
    chosen = only_view(settings, view)
    source = settings.open_source()
    time = None if source.is_one_history() else parse_time(at or "")
    enlarge_pipe()
    with closing(Workers(settings, Metrics(settings.connector))) as workers:
        for history in histories(chosen, source, views_only=bool(view)).values():
            commit = (
                history.partition.anchor() if at is None else _commit(source, history.partition, at, time)
            )
            if commit is None:
                continue
            rows = history.rows(history.partition.snapshot(commit))
            for (stream, batch), lines in workers.ahead(
                rows, lambda each: job_on(each[1], partial(_lines, each[0]))
            ):
                write_lines(_lines(stream, batch) if lines is None else lines)


def _commit(source: Source, partition: Partition, at: str, time: int | None) -> Commit | None:
    """A time means something in each table of a folder. None for one that was made later."""
    return source.find(at) if time is None else partition.commit_at(time)


def _lines(stream: Stream, batch: Emit, _: Worker | None = None) -> pa.Array:
    rows = batch.after
    assert rows is not None
    word = {Kind.EDGE: "edge", Kind.VIEW: "view"}.get(stream.kind, "type")
    parts: list[Part] = [f'{{"{word}":{literal(stream.name)}']
    if stream.kind is Kind.EDGE:
        for label, column in (("from", "src"), ("to", "dst")):
            parts += [f',"{label}":', *_ENCODER.value(rows[column].combine_chunks())]
        rows = rows.drop_columns(["src", "dst"])
    # A property called `id` keeps its underscore, since `data` has the entity's id under that name.
    declared = {c.name: c.declared for c in stream.columns or () if c.declared and c.declared != "id"}
    names = [declared.get(name) or name for name in rows.column_names]
    return concat([*parts, ',"data":', *_ENCODER.fields(names, rows.columns), "}"], rows.num_rows)
