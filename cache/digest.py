"""The one hash function, and how keys are made with it."""

import os
from typing import IO, Any

import msgspec
from blake3 import blake3

_DIGEST_BYTES = 20
DIGEST_LENGTH = 2 * _DIGEST_BYTES
_THREADED_FROM_BYTES = 4 << 20
_THREADS = min(os.cpu_count() or 1, 4)
_READ_BYTES = 8 << 20


class Hasher:
    """An incremental digest."""

    def __init__(self) -> None:
        self._state = blake3()

    def write(self, data: bytes) -> None:
        self._state.update(data)

    def hex(self) -> str:
        return self._state.hexdigest(_DIGEST_BYTES)


def digest_bytes(*parts: Any) -> str:
    """Of buffers, as if they were joined."""
    views = [memoryview(part).cast("B") for part in parts]
    # With a number, it makes a pool of its own. The shared one hangs in a forked process, such as a DataLoader's.
    state = blake3(max_threads=_THREADS if sum(map(len, views)) >= _THREADED_FROM_BYTES else 1)
    for view in views:
        state.update(view)
    return state.hexdigest(_DIGEST_BYTES)


class ListKey:
    """`key_of` one list, whose items come one at a time."""

    def __init__(self, length: int) -> None:
        self._hasher = Hasher()
        # None is one byte, so this leaves what comes before the items.
        self._hasher.write(msgspec.msgpack.encode(([None] * length,))[: -length or None])

    def add(self, item: object) -> None:
        self._hasher.write(msgspec.msgpack.encode(item))

    def hex(self) -> str:
        return self._hasher.hex()


def digest_stream(stream: IO[bytes]) -> str:
    hasher = Hasher()
    while chunk := stream.read(_READ_BYTES):
        hasher.write(chunk)
    return hasher.hex()


def key_of(*parts: object) -> str:
    """Names a combination of plain values: strings, bytes, numbers and nests of them."""
    return blake3(msgspec.msgpack.encode(parts)).hexdigest(_DIGEST_BYTES)
