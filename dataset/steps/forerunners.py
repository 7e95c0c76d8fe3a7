"""Takes unchanged blocks from a step's latest manifests, so that a new file costs no look-up of the others.

Each block has a mark, made of all that its result depends on. A manifest is trusted as it is on a hit.
"""

from collections.abc import Callable
from contextlib import suppress
from functools import cache, cached_property
from itertools import accumulate
from typing import Generic, TypeVar

from msgspec import Struct

from oncemap.cache.digest import DIGEST_LENGTH, key_of
from oncemap.cache.pages import Paged
from oncemap.cache.store import Cache, MissingObjectError

T = TypeVar("T")

_MARK_BYTES = DIGEST_LENGTH // 2
_MIN_BLOCKS = 8  # Fewer are looked up as quickly.
_MAX_FORERUNNERS = 8
_MAX_OLDER_BYTES = 2 << 20


class Forerunner(Struct, array_like=True):
    manifest: str
    marks: bytes  # of its blocks, in order


def _key_of_record(name: object) -> str:
    return key_of(name, "forerunners")


def forget_forerunners(store: Cache, name: object) -> None:
    """For a step that is forced to run, whose earlier results must not come back."""
    store.put_record("sources", _key_of_record(name), [])


class Forerunners(Generic[T]):
    def __init__(
        self, store: Cache, name: object, num_blocks: int, open_manifest: Callable[[str], list[T] | Paged[T] | None]
    ) -> None:
        """`open_manifest` gives each block's result, if the manifest of that key still holds."""
        self._cache, self._key, self._open = store, _key_of_record(name), cache(open_manifest)
        self.are_of_use = num_blocks >= _MIN_BLOCKS
        self.known: list[Forerunner] = []
        self._marks = bytearray()

    def load(self) -> None:
        if self.are_of_use:
            self.known = self._cache.get_record("sources", self._key, list[Forerunner]) or []

    @cached_property
    def _places(self) -> dict[bytes, tuple[str, int]]:
        return {
            each.marks[start : start + _MARK_BYTES]: (each.manifest, number)
            for each in reversed(self.known)
            for number, start in enumerate(range(0, len(each.marks), _MARK_BYTES))
        }

    def result_of_next(self, mark: str, is_wanted: bool = True) -> T | None:
        """To be asked once for each block, in order."""
        self._marks += (packed := bytes.fromhex(mark))
        with suppress(MissingObjectError):
            if is_wanted and (place := self._places.get(packed)) and (results := self._open(place[0])):
                return results[place[1]]
        return None

    def add(self, manifest: str) -> None:
        """That of the blocks that were asked about."""
        if self.are_of_use:
            others = [each for each in self.known if each.manifest != manifest]
            sizes = accumulate(len(each.marks) for each in others)
            older = [each for each, size in zip(others, sizes, strict=True) if size <= _MAX_OLDER_BYTES]
            latest = Forerunner(manifest, bytes(self._marks))
            self._cache.put_record("sources", self._key, [latest, *older][:_MAX_FORERUNNERS])
