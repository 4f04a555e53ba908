"""The views' paths in each partition. Partitions have type ids of their own."""

from collections.abc import Callable, Mapping
from dataclasses import replace

from ...store.address import address_of, scoped_id, unscoped_id
from ...store.errors import OmnifeedError, UsageError
from ...store.model import Partition, Source
from ..settings.model import Settings
from ..state.checkpoint import Checkpoint, ViewPath
from .rules import Rules
from .views import bind_paths


class ViewPaths:
    def __init__(self, bind: Callable[[str], dict[str, ViewPath]]) -> None:
        """`bind` gives the paths in a partition that is no branch, by the views' names."""
        self._bind = bind
        self._bound: dict[str, dict[str, ViewPath]] = {}

    def of(self, partition: str) -> dict[str, ViewPath]:
        """The caller binds a path again in place, if a commit replaces one of its types."""
        if partition not in self._bound:
            trunk = address_of(partition).trunk.name
            if trunk == partition:
                self._bound[partition] = self._bind(partition)
            else:
                self._bound[partition] = {
                    name: _moved(path, partition) for name, path in self.of(trunk).items()
                }
        return self._bound[partition]

    def forget(self, partition: str) -> None:
        self._bound.pop(partition, None)


def bind_views(
    settings: Settings,
    source: Source,
    rules: Rules,
    checkpoint: Callable[[], Checkpoint],
    polled: Callable[[], Mapping[str, Partition]],
) -> ViewPaths:
    """Refuses views that do not fit. Sources that arrive are bound one by one. `polled` gives the last poll's partitions."""
    streams = checkpoint().streams
    if not source.has_arrivals():
        paths = bind_paths(settings, source, streams, rules)
        return ViewPaths(lambda _: paths)

    def bind(name: str) -> dict[str, ViewPath]:
        """Views are about the graphs among the sources."""
        partition = polled().get(name) or source.partitions_beside(name).get(name)
        if partition is None or partition.obstacle_to_joins():
            return {}
        return bind_paths(settings, partition, checkpoint().streams_in(name), rules, name)

    if settings.views.keys() - {stream.name for stream in streams.values() if stream.path}:
        _require_one_to_fit(source, bind)
    return ViewPaths(bind)


def _require_one_to_fit(source: Source, bind: Callable[[str], dict[str, ViewPath]]) -> None:
    """New views that fit no graph are a mistake in the settings. Otherwise a graph that they do not fit is held."""
    refusal: UsageError | None = None
    for name in source.partitions():
        try:
            if bind(name):
                return
        except UsageError as error:
            refusal = refusal or error
        except OmnifeedError:  # Its own turn reports that.
            continue
    if refusal:
        raise refusal


def _moved(path: ViewPath, partition: str) -> ViewPath:
    return replace(path, types=tuple(scoped_id(partition, unscoped_id(id)) for id in path.types))
