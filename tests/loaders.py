"""Helpers for the tests of the loader."""

import json
from itertools import accumulate, islice

import numpy as np

from oncemap import Dataset, concatenate_datasets


def numbered(*sizes):
    """The column "n" counts the rows, which are in blocks of these sizes."""
    starts = accumulate(sizes, initial=0)
    return concatenate_datasets([Dataset.from_dict({"n": np.arange(at, at + n)}) for at, n in zip(starts, sizes)])  # noqa: B905


def ranks(ds, batch_size, world_size, state=None, **options):
    loaders = [ds.loader(batch_size, rank=rank, world_size=world_size, **options) for rank in range(world_size)]
    for loader in loaders if state else ():
        loader.load_state_dict(json.loads(json.dumps(state)))
    return loaders


def global_batches(loaders, steps=None, column="n"):
    """It fails unless all ranks take the same number of steps."""
    together = zip(*(islice(loader, steps) for loader in loaders), strict=True)
    return [[value for batch in step for value in np.asarray(batch[column]).tolist()] for step in together]


def flat(batches):
    return [value for batch in batches for value in batch]
