"""A remote file as a seekable one, read in ranges."""

import io
from collections.abc import Callable, Iterable
from itertools import pairwise
from typing import Any

from oncemap.cache.storage.requests import at_once

PART_BYTES = 8 << 20  # One connection to a bucket is slower than a machine's network.
_MAX_HOLE_BYTES = 512 << 10  # Downloading this much takes about as long as another request.


class RangedFile(io.RawIOBase):
    def __init__(self, size: int, get: Callable[[int, int], bytes]) -> None:
        self._size, self._get, self._position = size, get, 0
        self._fetched: list[tuple[int, bytes]] = []

    def prefetch(self, ranges: Iterable[tuple[int, int]]) -> None:
        """Gets these at once, close ones in one request, for the reads that follow."""
        self._fetched = self._download(ranges)

    def _download(self, ranges: Iterable[tuple[int, int]]) -> list[tuple[int, bytes]]:
        joined: list[list[int]] = []
        for start, stop in sorted((start, min(stop, self._size)) for start, stop in ranges):
            if joined and start - joined[-1][1] <= _MAX_HOLE_BYTES:
                joined[-1][1] = max(joined[-1][1], stop)
            elif start < stop:
                joined.append([start, stop])
        parts: list[tuple[int, int]] = []
        for start, stop in joined:
            count = max(1, round((stop - start) / PART_BYTES))
            bounds = [start + (stop - start) * number // count for number in range(count + 1)]
            parts += pairwise(bounds)
        contents = at_once(lambda part: self._get(*part), parts)
        return [(start, content) for (start, _), content in zip(parts, contents, strict=True)]

    def read(self, size: int | None = -1) -> bytes:
        return b"".join(self._pieces(size))

    def read_buffer(self, size: int | None = -1) -> bytes | memoryview:
        """Arrow prefers this to `read`, and is spared a copy."""
        pieces = self._pieces(size)
        return pieces[0] if len(pieces) == 1 else b"".join(pieces)

    def _pieces(self, size: int | None) -> list[memoryview]:
        start = min(self._position, self._size)
        stop = self._size if size is None or size < 0 else min(start + size, self._size)
        pieces = _within(self._fetched, start, stop)
        if sum(map(len, pieces)) < stop - start:
            pieces = _within(self._download([(start, stop)]), start, stop)
        self._position = stop
        return pieces

    def readall(self) -> bytes:
        return self.read()

    def readinto(self, buffer: Any) -> int:
        data = self.read(len(buffer))
        memoryview(buffer).cast("B")[: len(data)] = data
        return len(data)

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = max(0, offset + (0, self._position, self._size)[whence])
        return self._position

    def tell(self) -> int:
        return self._position

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True


def _within(parts: list[tuple[int, bytes]], start: int, stop: int) -> list[memoryview]:
    return [
        memoryview(data)[max(start - at, 0) : stop - at] for at, data in parts if at < stop and start < at + len(data)
    ]
