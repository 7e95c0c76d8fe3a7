"""Recognizes credentials, to keep them out of output and out of job records."""

import os
import re

from oncemap.cache.storage import public_url

_SECRET_NAME = re.compile(
    r"SECRET(?!S?_(FILE|PATH|NAME|DIR)$)|PASSW(OR)?D(?!_(FILE|PATH)$)|_PWD$|(^|_)TOKEN(_ID|_KEY|_\d+)?$|APIKEY"
    r"|(?<!SORT)(?<!JOIN)(?<!GROUP)(?<!PRIMARY)(?<!PARTITION)(?<!TEXT)(?<!LABEL)_KEY(_ID)?$|(ACCESS|PRIVATE)KEY",
    re.IGNORECASE,
)
# Shorter values are more likely ordinary words that merely occur in the text.
_MIN_SECRET_LENGTH = 8

_remembered: set[str] = set()


def is_secret_name(name: str) -> bool:
    return bool(_SECRET_NAME.search(name))


def remember_secrets(*values: str) -> None:
    """For secrets that are not in the environment."""
    _remembered.update(values)


def without_secrets(text: str) -> str:
    known = _remembered | {value for name, value in os.environ.items() if is_secret_name(name)}
    for secret in sorted(known, key=len, reverse=True):
        if len(secret) >= _MIN_SECRET_LENGTH:
            text = text.replace(secret, "***")
    return public_url(text)
