"""Structural fingerprints: equal for code and values that give equal results, in any process."""

from oncemap.cache.fingerprint import libraries  # noqa: F401  # It registers its rules.
from oncemap.cache.fingerprint.result import Fingerprint, FingerprintError, Part
from oncemap.cache.fingerprint.rules import register_fingerprint
from oncemap.cache.fingerprint.walker import examine

__all__ = ["Fingerprint", "FingerprintError", "Part", "examine", "fingerprint", "register_fingerprint"]


def fingerprint(value: object) -> str:
    """A digest of a value, or of a function and all that it reaches.

    Raises:
        FingerprintError: Something in it cannot be hashed. The message has the path to it.
    """
    return examine(value).digest
