"""Keeps a scheduler fed from a stream of items, a bounded distance ahead of whoever takes the results."""

from collections.abc import Iterator

from oncemap.cluster.scheduler import Scheduler
from oncemap.cluster.work import Item

_MAX_AHEAD_PER_WORKER = 8


class Feeder:
    def __init__(self, scheduler: Scheduler, items: Iterator[Item], min_ahead: int = 1) -> None:
        self._scheduler, self._items, self._min_ahead = scheduler, items, min_ahead
        self._added = 0

    def top_up(self, delivered: int) -> None:
        """The distance grows with use, so that taking a few rows computes few blocks."""
        workers = self._scheduler.workers
        # Only within a task do downloads overlap with work, so with a network the tasks should grow soon.
        pace = 2 if self._scheduler.waits_on_network else 1
        ahead = min(workers + pace * delivered // 2, pace * _MAX_AHEAD_PER_WORKER * workers)
        wanted = delivered + max(ahead, self._min_ahead)
        while self._added < wanted and (item := next(self._items, None)) is not None:
            self._scheduler.add_last(item)
            self._added += 1
