"""The row orders of `datasets`' methods, as indices."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from oncemap.blocks import BlockList
from oncemap.cache.digest import key_of
from oncemap.cache.store import Cache, MissingObjectError
from oncemap.reader import store
from oncemap.refs import Indices, Object, from_ipc
from oncemap.rows import read_columns
from oncemap.steps.hashing import DIGEST, DIGEST_BYTES
from oncemap.values.buffers import from_numpy, to_numpy
from oncemap.values.types import UUID, is_mutable

_MIN_CACHED_ROWS = 100_000


def checked_positions(key: Any, num_rows: int) -> Indices:
    """Negative ones count from the end."""
    positions = np.asarray(key if hasattr(key, "__array__") else list(key))
    if not positions.size:
        return np.empty(0, np.int64)
    if positions.dtype.kind not in "iu" or positions.ndim != 1:
        raise TypeError(f"Positions must be a flat list of integers, but got values of type {positions.dtype}.")
    lowest = int(positions.min())
    check_position(lowest, num_rows)
    check_position(int(positions.max()), num_rows)
    return positions.astype(np.int64) % num_rows if lowest < 0 else positions.astype(np.int64)


def check_position(position: int, num_rows: int) -> None:
    if not -num_rows <= position < num_rows:
        raise IndexError(f"There is no row {position:,}: the dataset has {num_rows:,} rows.")


def sorted_order(content: BlockList, keys: Sequence[tuple[str, str, str]], cache: Cache) -> Indices:
    """Each key is a column, an order and where nulls go. It is stable. Only the key columns are read."""
    import pyarrow.compute as pc

    names = [name for name, _, _ in keys]
    content.require(names, "sort")
    content = content.exported()
    if nested := [name for name in names if is_mutable(content.kinds[name]) and content.kinds[name] != UUID]:
        raise TypeError(f"Cannot sort by {nested[0]!r}, whose values are nested or of mixed types.")
    is_cached = content.num_rows >= _MIN_CACHED_ROWS and content.caches
    if is_cached:
        key = key_of("sort", keys, [content.column_identity(name) for name in names])
        if stored := cache.get_record("steps", key, Object):
            try:
                return to_numpy(from_ipc(cache.get_object(stored.digest)).chunk(0))
            except MissingObjectError:
                pass
    columns = read_columns(content, names).items()
    table = pa.table({name: each.cast(UUID.storage_type) if each.type == UUID else each for name, each in columns})
    order = to_numpy(pc.sort_indices(table, sort_keys=keys)).view(np.int64)
    if is_cached:
        cache.put_record("steps", key, store(from_numpy(order), cache))
    return order


def first_occurrences(hashed: BlockList) -> Indices:
    """The rows whose digest no earlier row has."""
    chunks = read_columns(hashed, [DIGEST])[DIGEST].chunks if hashed.blocks else []
    halves = [
        np.frombuffer(chunk.buffers()[1], np.uint64, 2 * len(chunk), DIGEST_BYTES * chunk.offset) for chunk in chunks
    ]
    high, low = np.concatenate([np.empty(0, np.uint64), *halves]).reshape(-1, 2).T
    # Sorting by the leading bits leaves few rows to compare in full. With the positions in the others, it is in place.
    bits = np.uint64(len(high).bit_length())
    keys = high >> bits << bits | np.arange(len(high), dtype=np.uint64)
    keys.sort()
    order, is_tied = (keys & np.uint64((1 << int(bits)) - 1)).view(np.int64), np.diff(keys >> bits) == 0
    tied = order[np.append(is_tied, False) | np.insert(is_tied, 0, False)] if len(order) else order
    tied = tied[np.lexsort((tied, low[tied], high[tied]))]
    is_first = np.ones(len(high), bool)
    is_first[tied[1:]] = (np.diff(high[tied]) != 0) | (np.diff(low[tied]) != 0)
    return np.flatnonzero(is_first)


def shard_of(num_rows: int, num_shards: int, index: int) -> range:
    """Contiguous. The first shards are longer by one."""
    size, longer = divmod(num_rows, num_shards)
    return range(*(size * each + min(each, longer) for each in (index, index + 1)))


def split_sizes(num_rows: int, test_size: float | None, train_size: float | None) -> tuple[int, int]:
    """Train, then test."""
    test_size = 0.25 if test_size is None and train_size is None else test_size
    sizes = []
    for name, size, rounded in (("train_size", train_size, math.floor), ("test_size", test_size, math.ceil)):
        if size is not None and not 0 < size < (1 if isinstance(size, float) else num_rows):
            raise ValueError(f"{name} must be a fraction between 0 and 1, or a count below {num_rows}; got {size!r}.")
        sizes.append(rounded(size * num_rows) if isinstance(size, float) else size)
    train = num_rows - (sizes[1] or 0) if sizes[0] is None else sizes[0]
    test = num_rows - train if sizes[1] is None else sizes[1]
    if not 0 < train <= num_rows - test:
        raise ValueError(f"{num_rows} rows cannot be split into {train} for training and {test} for testing.")
    return train, test


def stratified_split(labels: Indices, train: int, test: int, rng: np.random.Generator) -> tuple[Indices, Indices]:
    """It draws in the order that `datasets` does, so that a seed gives the same split."""
    counts = np.unique(labels, return_counts=True)[1]
    if counts.min() < 2 or min(train, test) < len(counts):
        raise ValueError("To stratify, each label needs two rows, and each split at least as many rows as labels.")
    for_train = _shares(counts, train, rng)
    for_test = _shares(counts - for_train, test, rng)
    by_label = np.split(np.argsort(labels, kind="stable"), np.cumsum(counts)[:-1])
    shuffled = [rows[rng.permutation(len(rows))] for rows in by_label]
    parts = [
        np.split(rows, [first, first + second])
        for rows, first, second in zip(shuffled, for_train, for_test, strict=True)
    ]
    return rng.permutation(np.concatenate([each[0] for each in parts])), rng.permutation(
        np.concatenate([each[1] for each in parts])
    )


def _shares(counts: Indices, total: int, rng: np.random.Generator) -> Indices:
    """By largest remainder, with lots drawn among ties."""
    exact = total * counts / counts.sum()
    shares: Indices = exact.astype(np.int64)
    remainders = exact - shares
    for remainder in np.unique(remainders)[::-1]:
        if missing := total - shares.sum():
            tied = np.flatnonzero(remainders == remainder)
            shares[rng.choice(tied, min(len(tied), missing), replace=False)] += 1
    return shares


def permutation(seed: Any, num_rows: int, epoch: int) -> Indices:
    return np.random.default_rng([seed, epoch] if epoch else seed).permutation(num_rows)
