"""Follows the advice in the halts of a table that hides something."""

import json
import re


def review_in(message):
    """The entry of `select.reviewed` that the message gives, as settings."""
    return {"select.reviewed": json.loads(re.search(r"`select\.reviewed: (\{.*?\})`", message)[1])}
