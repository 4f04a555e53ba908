"""Which columns of a Lance table could serve as its key."""

from collections.abc import Sequence

import pyarrow as pa

from ..model import Column, Kind, Role, Type
from .dataset import Version
from .table import LanceTable

USUAL_KEY = "id"
_KEY_TYPES = (
    pa.types.is_string,
    pa.types.is_large_string,
    pa.types.is_integer,
    pa.types.is_binary,
    pa.types.is_large_binary,
    pa.types.is_fixed_size_binary,
    pa.types.is_date,
    pa.types.is_timestamp,
    pa.types.is_floating,
    pa.types.is_decimal,
    pa.types.is_boolean,
)


def can_be_key(type: pa.DataType) -> bool:
    return any(test(type) for test in _KEY_TYPES)


def usual_key(version: Version) -> list[str]:
    """The column `id`, if there is one that can be a key. Letter case counts only where it tells two columns apart."""
    alike = [field for field in version.fields if field.name.casefold() == USUAL_KEY]
    found = [field for field in alike if field.name == USUAL_KEY] or alike
    return [found[0].name] if len(found) == 1 and can_be_key(found[0].type) else []


def keyed_by(table: str, version: Version, names: Sequence[str]) -> LanceTable:
    """Just these columns of a version, as its key, to find out whether they identify its rows."""
    fields = {field.name: field for field in version.fields}
    key = tuple(Column(name, fields[name].type, fields[name].nullable, Role.KEY) for name in names)
    return LanceTable(Type(Kind.TABLE, table, table), version, key, key, fields, unique_keys=False)
