"""The Dataset class, and the functions that combine several."""

import math
from collections.abc import Sequence
from typing import Any

from oncemap.api.core import checked_datasets
from oncemap.api.creating import Creating
from oncemap.plan.mixing import STRATEGIES, Mix
from oncemap.plan.reshape import Reshape, one_after_another
from oncemap.plan.zipping import side_by_side


class Dataset(Creating):
    """An immutable, ordered sequence of rows or other elements. Make one with `load_dataset` or a `from_*` method.

    Its methods are in `oncemap.api`.
    """


def concatenate_datasets(dsets: Sequence[Dataset], info: Any = None, split: Any = None, axis: int = 0) -> Dataset:
    """One dataset after another, with all their columns; or with `axis=1`, side by side."""
    if axis not in (0, 1):
        raise ValueError(f"axis must be 0 or 1, got {axis!r}.")
    first, *others = checked_datasets(dsets)
    return first._combined(Reshape(side_by_side if axis else one_after_another), *others)


def interleave_datasets(
    datasets: Sequence[Dataset],
    probabilities: Sequence[float] | None = None,
    seed: int | None = None,
    info: Any = None,
    split: Any = None,
    stopping_strategy: str = "first_exhausted",
) -> Dataset:
    """A row of each dataset in turn, or of one drawn by lot.

    Args:
        stopping_strategy: "first_exhausted" ends with the first dataset's last row. "all_exhausted" starts the
            others again until each has ended once; "all_exhausted_without_replacement" goes on without them.
    """
    first, *others = checked_datasets(datasets)
    if stopping_strategy not in STRATEGIES:
        raise ValueError(f"stopping_strategy must be one of {STRATEGIES}, got {stopping_strategy!r}.")
    if probabilities is not None:
        probabilities = list(probabilities)
        if (
            len(probabilities) != len(datasets)
            or min(probabilities) < 0
            or not math.isclose(sum(probabilities), 1, abs_tol=1e-8)
        ):
            raise ValueError(f"There must be a probability for each dataset, and their sum be 1; got {probabilities}.")
        seed = first._seed_or_draw(seed)
    return first._combined(Mix(probabilities, seed, stopping_strategy), *others)
