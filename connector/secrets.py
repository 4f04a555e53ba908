"""Keeps secrets out of logs and messages, whichever library tries to repeat them."""

import os
import re
from collections import deque

# Lance and Ray read these variables directly, so they never pass through the settings.
_VARIABLES = (
    "AWS_SECRET_ACCESS_KEY",
    "AWS_SESSION_TOKEN",
    "AZURE_CLIENT_SECRET",
    "AZURE_STORAGE_ACCESS_KEY",
    "AZURE_STORAGE_ACCOUNT_KEY",
    "AZURE_STORAGE_CLIENT_SECRET",
    "AZURE_STORAGE_MASTER_KEY",
    "AZURE_STORAGE_SAS_KEY",
    "AZURE_STORAGE_SAS_TOKEN",
    "AZURE_STORAGE_TOKEN",
    "GOOGLE_SERVICE_ACCOUNT_KEY",
    "RAY_AUTH_TOKEN",
)
_SIGNATURE = re.compile(r"(?<=[?&]sig=)[\w%+/=]+")  # The secret part of an Azure shared access signature.
_IN_URI = re.compile(r"(?<=://)[^/@\s]*:[^/@\s]*@")
_SHORTEST = 4  # Replacing a shorter secret, such as `a`, would garble every message.
_secrets: set[str] = set()
_retired = deque[str](maxlen=1000)


def keep_secret(value: str) -> None:
    _secrets.add(value)


def retire_secret(value: str) -> None:
    """Hides a replaced secret until many more have been replaced, so that short-lived tokens do not pile up."""
    _retired.append(value)
    _secrets.discard(value)


def scrub(text: str) -> str:
    known = [*_secrets, *_retired, *(os.environ.get(name, "") for name in _VARIABLES)]
    for secret in sorted((each for each in known if each in text), key=len, reverse=True):
        if len(secret) >= _SHORTEST:
            # Match whole words only. Otherwise a password such as `kafka` could be guessed from the words that it garbles.
            text = re.sub(rf"(?<![A-Za-z0-9]){re.escape(secret)}(?![A-Za-z0-9])", "***", text)
    return _SIGNATURE.sub("***", _IN_URI.sub("***@", text))
