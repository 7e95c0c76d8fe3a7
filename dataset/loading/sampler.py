"""Grain's way to say which records a host reads."""

import sys
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import count
from typing import Any

import numpy as np

from oncemap.loading.order import Shuffling, order_of
from oncemap.plan.orders import shard_of
from oncemap.refs import Indices

_KEYS_AT_ONCE = 1024


@dataclass(frozen=True)
class ShardOptions:
    """One of `shard_count` hosts. With `drop_remainder` all get equally many records."""

    shard_index: int
    shard_count: int
    drop_remainder: bool = False

    def __post_init__(self) -> None:
        if not 0 <= self.shard_index < self.shard_count:
            raise ValueError(f"shard_index must be from 0 to shard_count - 1, got {self}.")


@dataclass(frozen=True)
class RecordMetadata:
    index: int
    record_key: int | None
    rng: np.random.Generator | None

    def remove_record_key(self) -> "RecordMetadata":
        return replace(self, record_key=None)


@dataclass(frozen=True)
class IndexSampler:
    """Grain's sampler: a host has a contiguous range of records, which it shuffles anew in each epoch.

    Iteration gives this host's records; `sampler[index]` takes a global index, as Grain's DataLoader passes it. In
    `Dataset.loader(sampler=...)` it gives only the settings, and the order is the loader's global one.
    """

    num_records: int
    shard_options: ShardOptions = ShardOptions(0, 1)
    shuffle: bool = False
    num_epochs: int | None = None
    seed: int | None = None

    def __post_init__(self) -> None:
        if self.num_records < 1 or (self.num_epochs is not None and self.num_epochs < 1):
            raise ValueError(f"num_records and num_epochs must be at least 1, got {self}.")
        if self.shuffle and self.seed is None:
            raise ValueError("A sampler that shuffles needs a seed.")

    @classmethod
    def like(cls, sampler: Any) -> "IndexSampler":
        """Ours, or one with the settings of Grain's."""
        if isinstance(sampler, cls):
            return sampler
        if type(sampler).__name__ != cls.__name__:
            raise TypeError(f"sampler must be an IndexSampler, ours or Grain's, not a {type(sampler).__name__}.")
        return cls(*(getattr(sampler, f"_{name}") for name in cls.__dataclass_fields__))

    @property
    def _records(self) -> range:
        return shard_of(self._num_kept, self.shard_options.shard_count, self.shard_options.shard_index)

    @property
    def _num_kept(self) -> int:
        return self.num_records - self.num_records % self.shard_options.shard_count * self.shard_options.drop_remainder

    def __len__(self) -> int:
        """Of all hosts together."""
        return sys.maxsize if self.num_epochs is None else self._num_kept * self.num_epochs

    def __getitem__(self, index: int) -> RecordMetadata:
        records = self._records
        epoch, position = divmod(index // self.shard_options.shard_count, len(records) or 1)
        if index < 0 or not records or (self.num_epochs is not None and epoch >= self.num_epochs):
            raise IndexError(f"There is no index {index:,} in {self}.")
        if self.shuffle:
            run, within = divmod(position, _KEYS_AT_ONCE)
            position = int(_shuffled(len(records), self.seed, epoch, run)[within])
        rng = None if self.seed is None else np.random.Generator(np.random.Philox(key=self.seed + index))
        return RecordMetadata(index, records[position], rng)

    def __iter__(self) -> Iterator[RecordMetadata]:
        shard, size = self.shard_options, len(self._records)
        for turn in count() if self.num_epochs is None and size else range(size * (self.num_epochs or 0)):
            yield self[turn * shard.shard_count + shard.shard_index]


@lru_cache(64)
def _shuffled(size: int, seed: int, epoch: int, run: int) -> Indices:
    positions = np.arange(run * _KEYS_AT_ONCE, min((run + 1) * _KEYS_AT_ONCE, size))
    return order_of([0, size], Shuffling(seed, open_blocks=1), epoch).rows(positions)
