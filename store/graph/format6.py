"""Storage format 6 (OmniGraph 0.9 and 0.10): a table's pin is the one with the greatest Lance version."""

from operator import itemgetter

from ..lance.dataset import Version
from ..model import Commit
from . import flat
from .format_version import decoding
from .state import ManifestState

INCREMENTAL: bool = True


def state(manifest: Version, previous: tuple[Version, ManifestState] | None) -> ManifestState:
    with decoding(manifest.label, verified=True):
        return flat.fold(manifest, previous, itemgetter("table_version")).state(verified=True)


def history(manifest: Version, state: ManifestState, since: int) -> list[Commit]:
    with decoding(manifest.label, verified=True):
        return flat.history(manifest, state.commit, since)


def archived_state(state: ManifestState, id: str) -> ManifestState | None:
    return None
