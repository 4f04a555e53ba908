"""Chooses the decoder for a version of the manifest."""

from ..errors import Halt, Reason
from ..tables.dataset import Version
from . import format6
from .state import Decoder

_STAMP = "omnigraph:internal_schema_version"


def decoder_for(manifest: Version) -> Decoder:
    stamp = manifest.metadata.get(_STAMP)
    # Release 0.9 stamps a new graph only at its third version.
    early = stamp is None and manifest.number < 3
    if (stamp == "6" or early) and set(format6.COLUMNS) <= {field.name for field in manifest.fields}:
        return format6
    raise Halt(
        Reason.UNKNOWN_FORMAT,
        f"The graph's storage format ({stamp or 'not stated'}, in {manifest.label}) is not one that this "
        "release reads. Follow its server instead: omnifeed run https://HOST/graphs/NAME.",
    )
