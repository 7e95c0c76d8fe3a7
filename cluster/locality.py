"""Sends items to the nodes that have a copy of their input on their own disk."""

from collections import Counter, deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cache
from itertools import islice
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from oncemap.cluster.nodes import Nodes

_WINDOW = 512  # of the queue, within which items may change places
_ASKED_AT_ONCE = 8192
_ASKING_SECONDS = 2.0


def _call(function: Callable[[list[str]], list[str]], names: list[str]) -> list[str]:
    return function(names)


@cache
def _remote_call() -> Any:
    return ray.remote(num_cpus=0, max_retries=0)(_call)


def _copy_of(item: Any) -> str | None:
    return getattr(item, "local_copy", None)


class Locality:
    def __init__(self, nodes: Nodes, find_copies: Callable[[list[str]], list[str]]) -> None:
        self._nodes, self._find_copies = nodes, find_copies
        self._holders: dict[str | None, tuple[str, ...]] = {None: ()}

    def arrange(self, queue: deque[Any], busy: Iterable[str | None]) -> str | None:
        """Returns the node with the most room, after putting its own items first and those of other nodes last."""
        slots, running = self._nodes.slots(), Counter(busy)
        if len(slots) < 2:
            return None
        if any(_copy_of(item) not in self._holders for item in islice(queue, _WINDOW)):
            self._ask({_copy_of(item) for item in islice(queue, _ASKED_AT_ONCE)} - self._holders.keys())
        node = max(slots, key=lambda each: slots[each] - running[each])
        window = [queue.popleft() for _ in range(min(len(queue), _WINDOW))]
        held = [self._holders[_copy_of(item)] for item in window]
        order = sorted(range(len(window)), key=lambda at: 0 if node in held[at] else 2 if held[at] else 1)
        queue.extendleft(window[at] for at in reversed(order))
        return node if slots[node] > running[node] else None

    def _ask(self, names: set[Any]) -> None:
        self._holders |= dict.fromkeys(names, ())
        questions = {
            _remote_call()
            .options(scheduling_strategy=NodeAffinitySchedulingStrategy(node, soft=False))
            .remote(self._find_copies, list(names)): node
            for node in self._nodes.slots()
        }
        for answer in ray.wait(list(questions), num_returns=len(questions), timeout=_ASKING_SECONDS)[0]:
            with suppress(ray.exceptions.RayError):
                for name in ray.get(answer):
                    self._holders[name] += (questions[answer],)


def preferring(node: str) -> NodeAffinitySchedulingStrategy:
    return NodeAffinitySchedulingStrategy(node, soft=True, _spill_on_unavailable=True)
