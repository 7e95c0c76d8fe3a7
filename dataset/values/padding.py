"""Sequences of differing lengths, as the rows of one array."""

from typing import Any

import numpy as np

from oncemap.values.buffers import Numbers


def matrix_of(items: Numbers, lengths: Numbers, width: int, fill: Any) -> Numbers:
    """`items` has the sequences one after another. The type is theirs, or a wider one if `fill` needs it."""
    is_held = items.dtype.kind == "f" or (fill == int(fill) and np.asarray(fill).astype(items.dtype) == fill)
    matrix = np.full((len(lengths), width), fill, items.dtype if is_held else np.result_type(items, np.asarray(fill)))
    matrix[np.arange(width) < lengths[:, np.newaxis]] = items
    return matrix
