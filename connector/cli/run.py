"""`omnifeed run`."""

import click

from ..runtime.rest import may_rest
from ..runtime.scheduler import serve
from ..runtime.service import Service
from ..runtime.session import Scope
from ..settings.model import Settings
from ..telemetry.http import serving
from ..telemetry.logs import progress
from ..turns.watcher import Watcher
from .options import measured, optional_source, stats_option, with_settings


@click.command("run")
@optional_source
@click.option("--once", is_flag=True, help="Catch up, then exit.")
@stats_option
@with_settings()
def command(settings: Settings, once: bool, stats: str | None) -> None:
    """Follow SOURCE and publish its changes to Kafka.

    SOURCE is a graph (crm.omni, s3://…), a Lance table, a LanceDB folder or a server
    (https://host/graphs/crm).
    """
    poll_seconds = settings.poll_seconds
    with measured(settings, stats, served=True) as metrics:
        service = Service(settings, metrics, Scope(once=once), watcher=None if once else Watcher())
        with serving(settings.metrics, metrics, lambda: service.health.unready), progress(metrics.work):
            serve(service, poll_seconds, once=once, may_rest=may_rest(settings))
    if once:
        service.unmerged.require_none()
