"""Keeps a scheduler fed from a stream of items, a bounded distance ahead of whoever takes the results."""

from collections.abc import Iterator

from oncemap.cluster.scheduler import Scheduler
from oncemap.cluster.work import Item

_MAX_AHEAD_PER_WORKER = 8


class Feeder:
    def __init__(self, scheduler: Scheduler, items: Iterator[Item]) -> None:
        self._scheduler, self._items = scheduler, items
        self._added = 0

    def top_up(self, delivered: int) -> None:
        """The distance grows with use, so that taking a few rows computes few blocks."""
        workers = self._scheduler.workers
        wanted = delivered + min(workers + delivered // 2, _MAX_AHEAD_PER_WORKER * workers)
        while self._added < wanted and (item := next(self._items, None)) is not None:
            self._scheduler.add_last(item)
            self._added += 1
