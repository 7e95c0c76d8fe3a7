"""Counts how often each item was lost with its process or its machine."""

from collections.abc import Iterable
from typing import NamedTuple

from oncemap.cluster.work import Item, Report, Task

MAX_CRASHES = 4  # of one item. A worker that is told of the earlier ones can do better than to die again.
_MAX_LOST_MACHINES = 20


class _Count(NamedTuple):
    item: Item  # It is kept so that its id stays its own.
    crashes: int = 0
    machines: int = 0


class Losses:
    def __init__(self) -> None:
        self._counts: dict[int, _Count] = {}
        self._latest_crashed_twice = False

    def crashes_of(self, item: Item) -> int:
        return self._counts[id(item)].crashes if id(item) in self._counts else 0

    def add(self, task: Task, report: Report) -> bool:
        """Returns whether the task's items may be tried again."""
        for item in task.items:
            _, crashes, machines = self._counts.get(id(item), _Count(item))
            count = _Count(item, crashes + (report.lost == "process"), machines + (report.lost == "machine"))
            self._counts[id(item)] = count
        return count.crashes <= MAX_CRASHES and count.machines <= _MAX_LOST_MACHINES

    def finish(self, item: Item) -> None:
        self._latest_crashed_twice = self._counts.pop(id(item), _Count(item)).crashes > 1

    def hand_down(self, parts: Iterable[Item]) -> None:
        """What is left of the item that finished last is under the same suspicion."""
        if self._latest_crashed_twice:
            self._counts |= {id(part): _Count(part, crashes=1) for part in parts}
