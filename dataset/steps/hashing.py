"""The step that digests rows, so that duplicates can be found without moving them."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import msgspec
import pyarrow as pa
from blake3 import blake3

from oncemap.steps.tabular import Tabular
from oncemap.values.convert import to_values
from oncemap.values.packing import pack
from oncemap.values.types import UUID, is_mutable

DIGEST = "__digest__"
DIGEST_BYTES = 16


@dataclass(frozen=True)
class Hashing(Tabular):
    names: tuple[str, ...] | None
    kind = "drop_duplicates"

    def reads(self) -> frozenset[str] | None:
        return None if self.names is None else frozenset(self.names)

    def columns(self, arrays: Mapping[str, pa.ChunkedArray]) -> dict[str, pa.Array]:
        columns = [_comparable(arrays[name]) for name in sorted(arrays)]
        # A new hasher takes nearly as long as a short row does.
        hasher, digests = blake3(), []
        for row in map(msgspec.msgpack.Encoder().encode, zip(*columns, strict=True)):
            hasher.reset()
            digests.append(hasher.update(row).digest(DIGEST_BYTES))
        data = pa.py_buffer(b"".join(digests))
        return {DIGEST: pa.Array.from_buffers(pa.binary(DIGEST_BYTES), len(digests), [None, data])}


def _comparable(array: pa.ChunkedArray) -> list[Any]:
    if array.type == UUID:
        array = array.cast(UUID.storage_type)
    if pa.types.is_temporal(array.type):
        array = array.cast(pa.int64() if array.type.bit_width == 64 else pa.int32())
    return [pack(_in_key_order(value)) for value in to_values(array)] if is_mutable(array.type) else to_values(array)


def _in_key_order(value: Any) -> Any:
    if type(value) is dict:
        return {key: _in_key_order(value[key]) for key in sorted(value, key=repr)}
    return list(map(_in_key_order, value)) if type(value) is list else value
