"""Transforms as objects, for `Dataset.apply`. The first six are Grain's, and the rest tf.data's.

A Grain transform is subclassed, or made from a function: `Map(fn)`. Its result replaces the element.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from oncemap.dataset import Dataset

__all__ = [
    "Batch",
    "Filter",
    "FlatMap",
    "Map",
    "MapWithIndex",
    "RandomMap",
    "bucket_by_sequence_length",
    "group_by_window",
    "sloppy_interleave",
]

DatasetFunction = Callable[["Dataset"], "Dataset"]


class _FromFunction:
    _method: str

    def __init__(self, function: Callable[..., Any] | None = None) -> None:
        if function is not None:
            setattr(self, self._method, function)


class Map(_FromFunction):
    """One element in, one out. `Map(lambda x: x + 1)` turns 1, 2 into 2, 3."""

    _method = "map"

    def map(self, element: Any) -> Any:
        raise NotImplementedError


class MapWithIndex(_FromFunction):
    """Like Map, with the element's position first. Positions are dense, also after a filter."""

    _method = "map_with_index"

    def map_with_index(self, index: int, element: Any) -> Any:
        raise NotImplementedError


class RandomMap(_FromFunction):
    """Like Map, with a generator that the dataset's seed and the element's position decide. Do not keep it."""

    _method = "random_map"

    def random_map(self, element: Any, rng: np.random.Generator) -> Any:
        raise NotImplementedError


class FlatMap(_FromFunction):
    """One element in, up to `max_fan_out` out, as a list, a generator or a dataset."""

    _method = "flat_map"
    max_fan_out: int | None = None

    def __init__(self, function: Callable[..., Any] | None = None, max_fan_out: int | None = None) -> None:
        super().__init__(function)
        if max_fan_out is not None:
            self.max_fan_out = max_fan_out

    def flat_map(self, element: Any) -> Iterable[Any]:
        raise NotImplementedError


class Filter(_FromFunction):
    """Keeps the elements for which the result is truthy."""

    _method = "filter"

    def filter(self, element: Any) -> Any:
        raise NotImplementedError


@dataclass(frozen=True)
class Batch:
    """Stacks each leaf of `batch_size` elements: {"x": 1}, {"x": 2} become {"x": array([1, 2])}."""

    batch_size: int
    drop_remainder: bool = False
    batch_fn: Callable[[Sequence[Any]], Any] | None = None


def group_by_window(*args: Any, **options: Any) -> DatasetFunction:
    """See `Dataset.group_by_window`."""
    return lambda dataset: dataset.group_by_window(*args, **options)


def bucket_by_sequence_length(*args: Any, **options: Any) -> DatasetFunction:
    """See `Dataset.bucket_by_sequence_length`."""
    return lambda dataset: dataset.bucket_by_sequence_length(*args, **options)


def sloppy_interleave(map_func: Callable[..., Any], cycle_length: int, block_length: int = 1) -> DatasetFunction:
    """`Dataset.interleave` with `deterministic=False`."""
    return lambda dataset: dataset.interleave(map_func, cycle_length, block_length, deterministic=False)
