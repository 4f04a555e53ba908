# pyarrow is compiled and ships no types, and it makes its compute functions at import.
from typing import Any

def __getattr__(name: str) -> Any: ...
