"""Damage that keeps JSON well formed, which changing single bytes seldom does."""

import json

ODD = [
    None,
    True,
    -1,
    0,
    2**63,
    2**64 - 1,
    2**70,
    1.5,
    1e308,
    "",
    "é",
    "\0",
    "9" * 40,
    [],
    {},
    [[]],
    {"": None},
]


def damaged(value, rng):
    """The value with one part replaced or removed."""
    if isinstance(value, dict | list) and value and rng.random() < 0.9:
        value = value.copy()
        at = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
        if rng.random() < 0.1:
            del value[at]
        else:
            value[at] = damaged(value[at], rng)
        return value
    return rng.choice(ODD)


def damaged_json(data, rng):
    """None if it is not JSON."""
    try:
        return json.dumps(damaged(json.loads(data), rng)).encode()
    except (ValueError, RecursionError):
        return None
