"""What torch says of this process. It is never imported for that."""

import sys
from functools import cache
from typing import SupportsInt


def rank_and_world_size() -> tuple[int, int]:
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        return distributed.get_rank(), distributed.get_world_size()
    return 0, 1


def first_ranks_value(name: str, own: bytes) -> bytes:
    """That of whichever rank came first. Unlike a collective, it waits for no other."""
    store = sys.modules["torch.distributed"].distributed_c10d._get_default_store()
    return bytes(store.compare_set(f"oncemap/{name}", "", own.decode()))


def set_shared(counter: SupportsInt, value: int) -> SupportsInt:
    """A number that a DataLoader's persistent workers see change."""
    if (torch := sys.modules.get("torch")) is None:
        return value
    shared: SupportsInt = (
        (counter if isinstance(counter, torch.Tensor) else torch.tensor(0)).share_memory_().fill_(value)
    )
    return shared


def stream_worker() -> tuple[int, int]:
    """This one's number and how many there are, among the workers of a DataLoader that iterates over its dataset."""
    data = sys.modules.get("torch.utils.data")
    worker = data and data.get_worker_info()
    return (
        (worker.id, worker.num_workers)
        if data and worker and isinstance(worker.dataset, data.IterableDataset)
        else (0, 1)
    )


def as_stream_class(kind: type) -> type:
    """A DataLoader iterates only over instances of its IterableDataset, and indexes all else."""
    data = sys.modules.get("torch.utils.data")
    return _subclass(kind, data.IterableDataset) if data and hasattr(data, "IterableDataset") else kind


@cache
def _subclass(kind: type, base: type) -> type:
    return type(kind.__name__, (kind, base), {})
