"""Files and environment variables that a result depends on, and records that hold only while they do."""

import os
import stat
from collections.abc import Callable, Iterable
from functools import lru_cache
from typing import Any, Generic, Literal, TypeVar

from msgspec import Struct

from oncemap.cache.digest import digest_bytes, digest_stream, key_of
from oncemap.cache.storage import locate
from oncemap.cache.storage.local import stamp_of, unsettled_ns
from oncemap.cache.store import Cache, Shelf

InputKind = Literal["file", "folder", "status", "variable", "listing", "link", "directory", "private"]
T = TypeVar("T")

ABSENT = "absent"
ALL_NAMES = "*"  # the "variable" of code that goes through the whole environment
HASH_SEED = "=hash seed"  # No real variable has that sign in its name.
_MAX_VARIANTS = 4


class Input(Struct, frozen=True, array_like=True):
    """One thing that user code looked at. It holds a digest, never the value."""

    kind: InputKind
    name: str
    digest: str
    stamp: str = ""  # While a file has this stamp, it need not be read again.

    def holds(self) -> bool:
        return observe(self.kind, self.name, self).digest == self.digest


def observe(kind: InputKind, name: str, earlier: Input | None = None) -> Input:
    if kind == "private":
        return Input(kind, name, _unknown())
    if kind == "directory":
        return Input(kind, name, key_of(os.getcwdb()))
    if kind == "variable" and name == ALL_NAMES:
        return Input(kind, name, key_of(sorted(os.environb)))
    if kind == "variable" and name == HASH_SEED:
        return Input(kind, name, key_of(str(hash(HASH_SEED))))
    if kind == "variable":
        value = os.environb.get(os.fsencode(name))
        return Input(kind, name, ABSENT if value is None else key_of(name, value))
    path = os.path.expanduser(name)
    try:
        if kind == "listing":
            storage, url = locate(name)
            return Input(kind, name, key_of([file.identity for file in storage.find(url)]))
        if kind == "link":
            return Input(kind, name, key_of(os.readlink(os.fsencode(path))))
        status = os.stat(path)
        if kind == "folder":
            return Input(kind, name, digest_bytes(b"/".join(sorted(os.listdir(os.fsencode(path))))))
        if not stat.S_ISREG(status.st_mode):
            return Input(kind, name, "no regular file")
        if kind == "status":
            return Input(kind, name, f"{status.st_size} bytes")
        if unsettled_ns(status):
            return Input(kind, name, _digest_file.__wrapped__(path, ""))
        stamp = stamp_of(status)
        if earlier is not None and earlier.stamp == stamp:
            return earlier
        return Input(kind, name, _digest_file(path, stamp), stamp)
    except OSError as error:
        is_refused = kind == "listing" and not isinstance(error, FileNotFoundError)
        return Input(kind, name, _unknown() if is_refused else ABSENT)


def _unknown() -> str:
    """The digest of what cannot be looked at. It matches no other."""
    return os.urandom(8).hex()


@lru_cache(maxsize=4096)
def _digest_file(path: str, stamp: str) -> str:
    with open(path, "rb") as file:
        return digest_stream(file)


class Variant(Struct, Generic[T], array_like=True):
    inputs: list[Input]
    value: T


class Entry(Generic[T]):
    """A record with one value for each recent state of its inputs, so that switching back is a hit too."""

    def __init__(self, cache: Cache, shelf: Shelf, key: str, kind: Any) -> None:
        self._cache, self.key = cache, key
        self._shelf: Shelf = shelf
        self._kind = list[Variant[kind]]
        self._variants: list[Variant[T]] = []

    def recall(self, usable: Callable[[T], bool] = lambda value: True) -> Variant[T] | None:
        self._variants = self._cache.get_record(self._shelf, self.key, self._kind) or []
        for variant in self._variants:
            if all(item.holds() for item in variant.inputs) and usable(variant.value):
                return variant
        return None

    def changed_inputs(self) -> list[Input]:
        """After `recall` missed: what has changed since the latest value was stored."""
        return [item for variant in self._variants[:1] for item in variant.inputs if not item.holds()]

    def remember(self, value: T, inputs: Iterable[Input] = ()) -> None:
        latest = Variant(list(inputs), value)
        others = [variant for variant in self._variants if variant.inputs not in ([], latest.inputs)]
        self._cache.put_record(self._shelf, self.key, [latest, *others][:_MAX_VARIANTS])

    def forget(self) -> None:
        # An empty record also hides that of a cache beneath.
        self._cache.put_record(self._shelf, self.key, [])
