"""Choosing rows and changing their order."""

import sys
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from oncemap.api.core import Names, at_least, names_of
from oncemap.api.mapping import MappingRows
from oncemap.blocks import BlockList
from oncemap.plan import orders
from oncemap.plan.index import Index
from oncemap.plan.repeating import Repeat
from oncemap.plan.reshape import Pinned, Reshape, Span, one_after_another
from oncemap.plan.rewrite import Rewrite
from oncemap.plan.sequences import BufferedShuffle, strided
from oncemap.refs import Indices
from oncemap.sources.memory import columns_to_table, from_table, rows_to_columns
from oncemap.steps.hashing import Hashing
from oncemap.steps.op import Work
from oncemap.steps.step import RunOptions
from oncemap.steps.tabular import OPTIONS
from oncemap.values.features import ClassLabel, schema_for

if TYPE_CHECKING:
    from oncemap.dataset_dict import DatasetDict

_MAX_EAGER_REPEATS = 100_000
# These say where `datasets` keeps an index. Ours is in memory.
_INDEX_CACHE_ARGUMENTS = frozenset(
    f"{split}{name}"
    for split in ("", "train_", "test_")
    for name in (
        "keep_in_memory",
        "load_from_cache_file",
        "indices_cache_file_name",
        "writer_batch_size",
        "new_fingerprint",
    )
)


def _accept(arguments: Mapping[str, Any]) -> None:
    if unknown := sorted(arguments.keys() - _INDEX_CACHE_ARGUMENTS):
        raise TypeError(f"There is no argument {unknown[0]!r}.")


class Ordering(MappingRows):
    """These copy no rows. They accept, and do not need, the arguments with which `datasets` caches an index."""

    def select(self, indices: Iterable[int], **unneeded: Any) -> Self:
        """The rows at these positions, in this order. They may repeat."""
        _accept(unneeded)
        wanted = (
            indices
            if isinstance(indices, range)
            else np.array(indices if hasattr(indices, "__array__") else list(indices))
        )
        return self._transform(Index(partial(_checked, wanted)))

    def take(self, n: int) -> Self:
        """The first `n` rows, or all if there are fewer or `n` is -1."""
        at_least(-1, n=n)
        return self._transform(Span(0, sys.maxsize if n == -1 else int(n)))

    def skip(self, n: int) -> Self:
        at_least(0, n=n)
        return self._transform(Span(int(n)))

    def shard(self, num_shards: int, index: int, contiguous: bool | None = None, **unneeded: Any) -> Self:
        """One of `num_shards` parts, the first of which are longer by a row.

        Args:
            contiguous: False takes every `num_shards`-th row, which a lazy dataset can do as it streams. The default
                is True, as in `datasets`; for datasets of elements it is False, as in tf.data.
        """
        _accept(unneeded)
        at_least(1, num_shards=num_shards)
        if not 0 <= index < num_shards:
            raise ValueError(f"index must be from 0 to {num_shards - 1}, got {index}.")
        if self._traits.holds_elements if contiguous is None else not contiguous:
            return self._transform(Reshape(partial(strided, index, num_shards)))
        return self._transform(Index(lambda content, epoch: orders.shard_of(content.num_rows, num_shards, index)))

    def shuffle(
        self,
        seed: int | None = None,
        generator: np.random.Generator | None = None,
        *,
        buffer_size: int | None = None,
        reshuffle_each_iteration: bool | None = None,
        **unneeded: Any,
    ) -> Self:
        """The rows in a random order; for a given seed, that of `datasets`.

        Args:
            seed: By default it follows from `ds.seed(k)`, or else is drawn from NumPy's global generator.
            generator: To draw the order from, in the place of a seed.
            buffer_size: Picks at random from a buffer of this many rows, so that a lazy dataset can stream.
            reshuffle_each_iteration: Whether a later `repeat` gives each epoch its own order. By default it does
                with a buffer, after `ds.seed(k)`, and for datasets of elements.
        """
        _accept(unneeded)
        if generator is not None and (seed is not None or not isinstance(generator, np.random.Generator)):
            raise ValueError("Pass either a seed or a np.random.Generator. A buffer's size is passed as buffer_size=.")
        traits = self._traits
        if reshuffle_each_iteration is None:
            reshuffle_each_iteration = buffer_size is not None or traits.holds_elements or bool(traits.seeds)
        if generator is not None and buffer_size is None:
            return self.select(generator.permutation(self._content.num_rows))
        seed = int(generator.integers(2**32)) if generator is not None else self._seed_or_draw(seed)
        if buffer_size is None:
            choose = lambda content, epoch: orders.permutation(seed, content.num_rows, epoch)  # noqa: E731
            return self._transform(Index(choose, reshuffle_each_iteration))
        at_least(1, buffer_size=buffer_size)
        return self._transform(BufferedShuffle(buffer_size, seed, reshuffle_each_iteration))

    def _seed_or_draw(self, seed: int | None) -> int:
        seed = self._next_seed() if seed is None else seed
        return int(np.random.randint(2**32, dtype=np.int64)) if seed is None else seed

    def sort(
        self,
        column_names: Names,
        reverse: bool | Sequence[bool] = False,
        null_placement: str = "at_end",
        **unneeded: Any,
    ) -> Self:
        """A stable sort. The key columns must fit in this process's memory; the others are not read."""
        _accept(unneeded)
        names = names_of(column_names)
        reversals = [reverse] * len(names) if isinstance(reverse, bool) else reverse
        placement = {"first": "at_start", "last": "at_end"}.get(null_placement, null_placement)
        if len(reversals) != len(names) or placement not in ("at_start", "at_end"):
            raise ValueError(
                "reverse needs one value or one for each column; null_placement is 'at_start' or 'at_end'."
            )
        keys = [
            (name, "descending" if flag else "ascending", placement)
            for name, flag in zip(names, reversals, strict=True)
        ]
        cache = self._settings.cache
        return self._transform(Index(lambda content, epoch: orders.sorted_order(content, keys, cache)))

    def drop_duplicates(self, columns: Names | None = None, num_proc: int | None = None) -> Self:
        """Keeps the first of the rows that agree in these columns, or by default in all.

        The workers digest the rows. This process needs about 100 bytes for each.
        """
        names = None if columns is None else names_of(columns)
        if names == ():
            raise ValueError("drop_duplicates needs at least one column, or None for all.")
        self._content.require(names or (), "drop_duplicates")
        work = Work(options=replace(OPTIONS, num_proc=num_proc), name=", ".join(names or ()))
        hashed = self._then(self._step(work, Hashing(names)))
        return self._transform(Index(lambda content, epoch, digests: orders.first_occurrences(digests)), hashed)

    def train_test_split(
        self,
        test_size: float | None = None,
        train_size: float | None = None,
        shuffle: bool = True,
        stratify_by_column: str | None = None,
        seed: int | None = None,
        generator: np.random.Generator | None = None,
        **unneeded: Any,
    ) -> "DatasetDict":
        """The splits "train" and "test". A size is a fraction or a count; by default a quarter is for testing."""
        from oncemap.dataset_dict import DatasetDict

        _accept(unneeded)
        num_rows = self._content.num_rows
        train, test = orders.split_sizes(num_rows, test_size, train_size) if num_rows else (0, 0)
        parts: Sequence[Indices | range] = range(train), range(train, train + test)
        if stratify_by_column is not None:
            self._content.require([stratify_by_column], "stratify_by_column")
            if not shuffle or not isinstance(self.features[stratify_by_column], ClassLabel):
                raise ValueError(
                    "To stratify, shuffle must be on and the column a ClassLabel; see class_encode_column."
                )
        if shuffle and num_rows:
            rng = generator or np.random.default_rng(self._seed_or_draw(seed))
            if stratify_by_column is None:
                order = rng.permutation(num_rows)
                parts = order[test : test + train], order[:test]
            else:
                labels = self.materialize().with_format("numpy")[stratify_by_column][:]
                parts = orders.stratified_split(labels, train, test, rng)
        pinned = self._then(Pinned())
        splits: dict[str, Any] = {"train": pinned.select(parts[0]), "test": pinned.select(parts[1])}
        return DatasetDict(splits)

    def repeat(self, num_times: int | None = None, *, reseed_each_epoch: bool = True) -> Self:
        """The rows again and again; without a count, or with -1, endlessly, which makes the dataset lazy.

        Random maps upstream draw afresh in each epoch, and some shuffles give another order; see `shuffle`.
        `reseed_each_epoch=False` makes all epochs alike. More than 100,000 times makes the dataset lazy too.
        """
        times = None if num_times in (None, -1) else max(int(num_times or 0), 0)
        is_lazy = self._traits.is_lazy or (times or 0) > _MAX_EAGER_REPEATS
        return self._transform(Repeat(times, varies=reseed_each_epoch), is_lazy=is_lazy)

    def concatenate(self, dataset: "Ordering") -> Self:
        """This dataset's rows, then the other's."""
        return self._combined(Reshape(one_after_another), dataset)

    def add_item(self, item: Mapping[str, Any], new_fingerprint: str | None = None) -> Self:
        added = self._of(from_table(columns_to_table(rows_to_columns([item]))))
        if not self._traits.is_lazy:
            shared = {name: feature for name, feature in self.features.items() if name in item and self.num_rows}
            added = added._cast(schema_for(shared), False, RunOptions(keep_in_memory=True))
        return self._transform(Reshape(one_after_another), added)

    def flatten_indices(
        self,
        keep_in_memory: bool = False,
        cache_file_name: str | None = None,
        writer_batch_size: int | None = 1000,
        features: Any = None,
        disable_nullable: bool = False,
        num_proc: int | None = None,
        new_fingerprint: str | None = None,
    ) -> Self:
        """Writes the rows to the cache in their present order, so that reading them in that order is quick."""
        options = replace(OPTIONS, num_proc=num_proc, keep_in_memory=keep_in_memory)
        result = self._then(Rewrite(options, self._settings, self._traits.is_lazy))
        return result if features is None else result._cast(schema_for(features), True, options)


def _checked(wanted: Indices | range, content: BlockList, epoch: int) -> Indices | range:
    if isinstance(wanted, range) and (
        not wanted or 0 <= min(wanted[0], wanted[-1]) <= max(wanted[0], wanted[-1]) < content.num_rows
    ):
        return wanted or range(0)
    return orders.checked_positions(wanted, content.num_rows)
