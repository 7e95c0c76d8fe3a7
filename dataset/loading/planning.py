"""Divides a dataset's plan into what a loader reads from the cache and what it runs on the fly."""

from contextlib import suppress

from oncemap.cache.store import MissingObjectError
from oncemap.loading.cached import Cached
from oncemap.loading.computed import Computed
from oncemap.loading.feed import Feed
from oncemap.loading.mixture import Mixture
from oncemap.loading.order import Shuffling
from oncemap.plan.node import Node, Op
from oncemap.plan.proportions import Proportional, mixed_length
from oncemap.plan.repeating import Repeat


def feed_of(node: Node, shuffling: Shuffling | None) -> Feed:
    top = node
    ops: list[Op] = []
    while node.is_eager == top.is_eager and (node.draws_anew or not node.is_eager) and node.op.on_picked_rows():
        # An eager step that has changed since fails only if a second epoch comes.
        with suppress(MissingObjectError):
            node.op.freeze()
        ops.insert(0, node.op.on_picked_rows() or node.op)
        node = node.parents[0]
    if ops:
        return Computed(feed_of(node, shuffling), ops, Cached(top, shuffling) if top.is_eager else None)
    if not node.is_eager and (mixture := _mixture_of(node, shuffling)):
        return mixture
    if node.is_endless:
        raise ValueError(
            "A loader needs to know where each row is, but this endless dataset filters, batches or reorders its rows. "
            "Leave out repeat(), and pass num_epochs=None to the loader. For weights, use Dataset.mix."
        )
    return Cached(node, shuffling)


def _mixture_of(node: Node, shuffling: Shuffling | None) -> Mixture | None:
    op = node.op
    if not (isinstance(op, Proportional) or (isinstance(op, Repeat) and op.varies)):
        return None
    # Datasets with equal blocks would otherwise be read in step.
    seeds = [shuffling and shuffling.for_source(at) for at in range(len(node.parents))]
    feeds = [feed_of(parent, seed) for parent, seed in zip(node.parents, seeds, strict=True)]
    if not all(feed.has_one_length for feed in feeds):
        return None
    lengths = [feed.length(0) for feed in feeds]
    if isinstance(op, Proportional):
        return Mixture(feeds, op.shares, mixed_length(lengths, op.shares))
    is_empty = 0 in (lengths[0], op.times)
    return Mixture(feeds, [1], 0 if is_empty else lengths[0] and op.times and lengths[0] * op.times)
