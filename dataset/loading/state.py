"""A loader's saved state, and whether it is of the same data."""

from collections.abc import Mapping, Sequence
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
from msgspec import Struct

from oncemap.blocks import BlockList
from oncemap.cache.digest import key_of
from oncemap.loading.cached import Source
from oncemap.loading.feed import Feed
from oncemap.refs import digest_column
from oncemap.values.buffers import as_array
from oncemap.values.convert import conform
from oncemap.values.types import STORED_FILE, is_media

VERSION = 1
_MAX_DIGESTED_BYTES = 64 << 20
_SAMPLED_ROWS = 256


class Ordering(Struct, frozen=True):
    """The loader's arguments that decide the order."""

    shuffle: bool
    seed: int
    shuffle_blocks: int
    group_by_length: str | None


class Witness(Struct, frozen=True):
    """Equal rows may be stored in other files or pieces, so where the identity differs, the values decide."""

    layout: str
    identity: str
    values: str
    is_sampled: bool


class State(Struct, frozen=True):
    version: int
    epoch: int
    position: int
    first_epoch: int
    group_rows: int  # the size of the batches that rows were grouped for
    order: Ordering
    data: Witness


def parse_state(saved: Any) -> State:
    version = saved.get("version") if isinstance(saved, Mapping) else None
    if isinstance(version, int) and version > VERSION:
        raise ValueError(f"This loader state has version {version}, and needs a later release of oncemap.")
    try:
        state = msgspec.convert(saved, State)
    except msgspec.ValidationError as error:
        raise ValueError(f"This is not what a loader's state_dict() returned: {error}.") from None
    if min(state.epoch, state.position, state.first_epoch, state.group_rows - 1, state.version - 1) < 0:
        raise ValueError("This is not what a loader's state_dict() returned: a count is out of range.")
    return state


def check_order(saved: Ordering, own: Ordering) -> None:
    unused = () if own.shuffle or own.group_by_length else ("seed", "shuffle_blocks")
    if names := [
        name for name in own.__struct_fields__ if name not in unused and getattr(saved, name) != getattr(own, name)
    ]:
        then, now = (", ".join(f"{name}={getattr(each, name)!r}" for name in names) for each in (saved, own))
        raise ValueError(f"The state was saved with {then}, but this loader has {now}, which gives another order.")


class Data:
    """The cached rows that one epoch of a feed draws on."""

    def __init__(self, feed: Feed, epoch: int) -> None:
        self._sources = [each.source for each in feed.sources(epoch)]
        self._contents = [source.content for source in self._sources]
        self._layout = key_of(feed.arrangement(), [content.offsets for content in self._contents])
        self._witness: Witness | None = None

    def is_that_of(self, feed: Feed, epoch: int) -> bool:
        return self._sources == [each.source for each in feed.sources(epoch)]

    def witness(self) -> Witness:
        if self._witness is None:
            is_sampled = any(each.is_remote or each.nbytes > _MAX_DIGESTED_BYTES for each in self._contents)
            self._witness = Witness(self._layout, self._identity(), self._values(is_sampled), is_sampled)
        return self._witness

    def check(self, saved: Witness, strict: bool) -> None:
        if saved.layout != self._layout:
            problem = "its number of rows, its blocks or its weights were not those of this dataset"
        elif not strict:
            return
        elif saved.identity != self._identity() and saved.values != self._values(saved.is_sampled):
            problem = "its rows had other columns, other values or another order (strict=False accepts that)"
        else:
            self._witness = msgspec.structs.replace(saved, identity=self._identity())
            return
        raise ValueError(f"The state was saved from other data: {problem}. Go on with that data, or without the state.")

    def _identity(self) -> str:
        return key_of([content.identity for content in self._contents])

    def _values(self, is_sampled: bool) -> str:
        return key_of([(_outline(source.content), _digests(source, is_sampled)) for source in self._sources])


def _outline(content: BlockList) -> object:
    return sorted(content.schema.names), [file.size for file in content.files]


def _digests(source: Source, is_sampled: bool) -> Sequence[str]:
    content = source.content
    start, stop = (
        content.offsets[len(content.blocks) // 2 :][:2] if is_sampled and content.blocks else (0, content.num_rows)
    )
    rows = np.arange(start, stop, (stop - start) // _SAMPLED_ROWS + 1 if is_sampled else 1)
    columns = source.take(sorted(content.schema.names), rows)
    return [digest_column(pa.chunked_array([_without_paths(as_array(column))])) for column in columns.values()]


def _without_paths(array: pa.Array) -> pa.Array:
    """Images and audio stay the same in another folder."""
    return conform(array, STORED_FILE).flatten()[0] if is_media(array.type) else array
