"""The views' paths in each partition. Partitions have type ids of their own."""

from collections.abc import Callable
from dataclasses import replace

from ...store.address import address_of, scoped_id, unscoped_id
from ..state.checkpoint import ViewPath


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


def _moved(path: ViewPath, partition: str) -> ViewPath:
    return replace(path, types=tuple(scoped_id(partition, unscoped_id(id)) for id in path.types))
