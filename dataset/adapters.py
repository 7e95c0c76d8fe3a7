"""The user's functions, adapted so that an ordinary element step can run them."""

from bisect import bisect_right
from collections.abc import Callable, Iterable, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass
from typing import Any

import numpy as np

from oncemap import nests
from oncemap.values.window import Window

_UNCHANGEABLE = (int, float, str, bytes, type(None), np.number)


@dataclass
class Scanner:
    function: Callable[[Any, Any], tuple[Any, Any]]
    state: Any

    def __call__(self, element: Any) -> Any:
        self.state, result = self.function(self.state, element)
        # The result may be a part of a state that the next call changes in place.
        return result if isinstance(self.state, _UNCHANGEABLE) else deepcopy(result)


def key_of_element(key_func: Callable[[Any], Any], element: Any) -> Any:
    key = key_func(element)
    return key.item() if isinstance(key, np.generic) or getattr(key, "ndim", None) == 0 else key


def reduce_window(reduce_func: Callable[[Any, Any], Iterable[Any]], group: Mapping[str, Any]) -> Iterable[Any]:
    return reduce_func(group["keys"][0], Window(group["elements"]))


def collect(map_func: Callable[[Any], Iterable[Any]], element: Any) -> dict[str, Any]:
    """What `interleave` stores for one input."""
    members = nests.listed(map_func(element), None)
    return {"members": members, "count": len(members), "has_none": any(member is None for member in members)}


def bucket_of(length_func: Callable[[Any], int], boundaries: Sequence[int], element: Any) -> int:
    return bisect_right(boundaries, length_func(element))


@dataclass(frozen=True)
class BucketBatcher:
    boundaries: Sequence[int]
    sizes: Sequence[int]
    padding: tuple[Any, Any] | None  # shapes and values
    pads_to_boundary: bool
    drop_remainder: bool

    def __call__(self, bucket: int, elements: Sequence[Any]) -> list[Any]:
        if self.pads_to_boundary and bucket == len(self.boundaries):
            raise ValueError(f"With pad_to_bucket_boundary, every length must be below {self.boundaries[-1]}.")
        if self.drop_remainder and len(elements) < self.sizes[bucket]:
            return []
        if self.padding is None:
            return [nests.stack(elements)]
        return [
            nests.pad_and_stack(elements, *self.padding, self.boundaries[bucket] - 1 if self.pads_to_boundary else None)
        ]
