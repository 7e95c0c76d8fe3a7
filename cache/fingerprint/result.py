"""What a walk gives: a fingerprint, or an error with the path to its cause."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from types import FunctionType
from typing import Any

from msgspec import Struct

_SECRET_NAME = re.compile(r"secret|passw|credential|(?<![a-z])(key|token|pin|salt|auth)(?![a-z])", re.IGNORECASE)


class FingerprintError(TypeError):
    """A value that a step depends on cannot be hashed, or cannot be sent to workers."""

    @classmethod
    def at(cls, trail: Iterable[str], value: object, action: str, cause: BaseException) -> "FingerprintError":
        kind = type(value).__qualname__
        return cls(
            f"Cannot {action} {' → '.join(trail)}, a {kind}: {cause}\n"
            "  If it is a connection, a file or another live resource, create it inside the function; a "
            "helper under @functools.cache creates it once per worker.\n"
            "  If it is part of your own class, leave it out in __getstate__. If only the hash fails, see "
            "oncemap.register_fingerprint."
        )


class Part(Struct, frozen=True, array_like=True):
    """One named ingredient of a fingerprint, kept to say later what has changed."""

    digest: str
    shown: str | None = None  # Only numbers and the like: a string may be a secret.

    @classmethod
    def of(cls, name: str, digest: str, value: object) -> "Part":
        is_harmless = value is None or type(value) in (bool, int, float)
        return cls(digest, repr(value) if is_harmless and not _SECRET_NAME.search(name) else None)


@dataclass
class Fingerprint:
    """A digest, and what was met on the way to it."""

    digest: str = ""
    parts: dict[str, Part] = field(default_factory=dict)
    libraries: dict[str, str] = field(default_factory=dict)  # module -> version
    library_names: set[str] = field(default_factory=set)  # such as "os.environ.get"
    functions: list[FunctionType] = field(default_factory=list)  # the user's
    instances: list[tuple[str, Any]] = field(default_factory=list)  # label, object that is not plain data
    mutables: list[tuple[str, Any]] = field(default_factory=list)  # label, container or object of the user's own
    words: set[str] = field(default_factory=set)  # strings and attribute names
    paths: set[str] = field(default_factory=set)  # constants and variables that might name a file
    introspects: bool = False  # Whether something may read annotations and docstrings.
    indirect: list[Any] = field(default_factory=list)  # modules and classes that are only found at run time

    def absorb(self, other: "Fingerprint") -> None:
        """Adds what another walk met. The digest and the parts stay."""
        self.libraries |= other.libraries
        self.library_names |= other.library_names
        self.functions += [function for function in other.functions if function not in self.functions]
        self.instances += other.instances
        self.mutables += other.mutables
        self.introspects |= other.introspects
        self.words |= other.words
        self.paths |= other.paths
        self.indirect += other.indirect
