"""Feeds items to an executor: a bounded number of tasks, each sized by how long items have taken."""

import heapq
import math
import sys
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable
from itertools import islice
from typing import Any

from oncemap.cluster import metrics
from oncemap.cluster.choose import choose_executor
from oncemap.cluster.failure import Failure
from oncemap.cluster.losses import Losses
from oncemap.cluster.task import NETWORK_THREADS
from oncemap.cluster.timeline import Span, bounded
from oncemap.cluster.work import Item, Job, Placement, Report, Task, Turn

_TASK_SECONDS = 0.25  # long enough to hide the cost of a task, short enough for a lively progress bar
_NETWORK_TASK_SECONDS = 1.5  # Only within a task do downloads overlap with work.
_MAX_TASKS_PER_SECOND = 200  # of all workers, which keeps the driver from being their limit
_MAX_TASK_ITEMS = 256
_QUEUED_ITEMS = 16_384
_SHARE_SECONDS_IF_IDLE = 0.02  # when other workers have nothing to do
_FIRST_SECONDS = 20.0  # of all workers together
_SHARE_SECONDS_AT_FIRST = 0.5  # shows the speed soon, and lets a Ray that has come up take over
_SHARE_SECONDS = 5.0  # bounds the work that a crash loses
_POLL_SECONDS = 0.25
_MIN_DELAY_SECONDS, _MAX_DELAY_SECONDS = 0.05, 2.0


class ItemFailedError(Exception):
    def __init__(self, item: Any, failure: Failure) -> None:
        self.item, self.failure = item, failure


class Scheduler:
    def __init__(
        self, job: Job, items: Iterable[Item], weight: int, placement: Placement, in_order: bool = False
    ) -> None:
        """The items are taken as they are needed. `weight` is at least that of all."""
        self._coming, self._queue = iter(items), deque[Item]()
        self._weight_left = self._weight_to_come = weight
        self._draw(_QUEUED_ITEMS)
        self._executor = choose_executor(job, placement)
        self._placement, self._in_order, self.waits_on_network = placement, in_order, job.waits_on_network
        self._task_seconds = _NETWORK_TASK_SECONDS if job.waits_on_network else _TASK_SECONDS
        self._began = time.monotonic()
        self._weight_streamed = 0
        self._busy_seconds = 0.0
        self.workers = min(self._executor.capacity(0), placement.max_tasks or sys.maxsize)
        self._running: dict[Any, Task] = {}
        self._free_slots: list[int] = []
        # Both decay, so that the estimate follows a change from cached to computed items.
        self._recent_seconds = self._recent_weight = 0.0
        self._delayed: deque[tuple[float, Item]] = deque()
        self._losses = Losses()
        self.retries = 0
        self.spans: list[Span] = []

    @property
    def executor_name(self) -> str:
        return self._executor.name

    @property
    def _is_stream(self) -> bool:
        return self._weight_streamed > 0

    @property
    def _weight_done(self) -> int:
        """But for a constant. What is handed back is not done, and what a stream adds undoes nothing."""
        return self._weight_streamed - self._weight_left

    def _draw(self, count: int) -> None:
        self._queue += (items := list(islice(self._coming, count)))
        self._weight_to_come -= sum(item.weight for item in items)
        if len(items) < count:
            self._weight_left -= self._weight_to_come
            self._weight_to_come = 0

    def add_first(self, items: list[Any]) -> None:
        """Puts items, such as the rest of a slow one, ahead of all that are waiting."""
        self._queue.extendleft(reversed(items))
        self._weight_left += sum(item.weight for item in items)
        self._losses.hand_down(items)

    def add_last(self, item: Item) -> None:
        """For a stream, whose length is not known."""
        self._queue.append(item)
        self._weight_left += item.weight
        self._weight_streamed += item.weight

    def add_later(self, item: Item) -> None:
        """For an item that another job is at. The longer that goes on, the less often it is asked about."""
        now = time.monotonic()
        self._delayed.append((now + min(_MIN_DELAY_SECONDS + (now - self._began) / 20, _MAX_DELAY_SECONDS), item))
        self._weight_left += item.weight
        self._losses.hand_down([item])

    def results(self, on_wait: Callable[[], None]) -> Generator[tuple[Any, Any], None, None]:
        """Each item with its result, as they finish. Closing it cancels the tasks in flight."""
        try:
            while self._queue or self._running or self._delayed:
                self._fill()
                done = self._next_done()
                if done is None:
                    on_wait()
                    continue
                task, report = self._running.pop(done[0]), done[1]
                heapq.heappush(self._free_slots, task.turn.slot)
                finished = len(report.results)
                self._queue.extendleft(reversed(task.items[finished:]))
                if report.lost:
                    self.retries += 1
                    metrics.count(self._placement.label, "retries", 1)
                    if self._losses.add(task, report):
                        continue
                done_before = self._weight_done
                for item, result in zip(task.items, report.results, strict=False):
                    self._weight_left -= item.weight
                    self._losses.finish(item)
                    yield item, result
                if report.failure is not None:
                    raise ItemFailedError(task.items[finished], report.failure)
                self._note_time(report, self._weight_done - done_before)
        finally:
            self._executor.close(list(self._running))

    def _next_done(self) -> tuple[Any, Report] | None:
        timeout = _POLL_SECONDS
        if self._delayed and not self._queue:
            timeout = min(timeout, max(self._delayed[0][0] - time.monotonic(), _MIN_DELAY_SECONDS))
        if self._running:
            return self._executor.next_done(list(self._running), timeout)
        time.sleep(timeout)
        return None

    def _note_time(self, report: Report, weight: int) -> None:
        self._busy_seconds += report.seconds
        self._recent_seconds = self._recent_seconds * 0.7 + report.seconds
        self._recent_weight = self._recent_weight * 0.7 + weight
        self.spans.append(Span(report.worker, report.began, report.seconds))
        self.spans = bounded(self.spans, self.workers)

    def keep_busy(self) -> None:
        """For a stream that is about to wait for its reader. This thread's own task would not begin meanwhile."""
        if self.executor_name != "inline":
            self._fill()

    def _fill(self) -> None:
        """Gives tasks to the workers that are free."""
        while self._delayed and self._delayed[0][0] <= time.monotonic():
            self._queue.append(self._delayed.popleft()[1])
        pace = self._recent_seconds / self._recent_weight if self._recent_weight > 0 else None
        # A stream is expected to go on for as long again as it has run.
        workers = self._executor.capacity(max(self._weight_left * (pace or 0), self._busy_seconds * self._is_stream))
        workers = self.workers = min(workers, self._placement.max_tasks or workers)
        task_seconds = max(self._task_seconds, workers / _MAX_TASKS_PER_SECOND)
        while self._queue and len(self._running) < workers:
            if not self._in_order:
                self._executor.arrange(self._queue)
            # Near the end tasks shrink, so that the workers finish together. Less so with a network, since each
            # task begins by waiting for it.
            share = self._weight_left / (workers if self._is_stream else 2 * workers - self.waits_on_network)
            items = self._take(
                min(task_seconds / pace, share) if pace else 0, self._first_wave(workers) if pace is None else 1
            )
            if len(self._queue) < _QUEUED_ITEMS // 2:
                self._draw(_QUEUED_ITEMS // 2)
            if workers > 1 and len(self._queue) < workers:
                share_after = _SHARE_SECONDS_IF_IDLE
            elif self._busy_seconds < _FIRST_SECONDS:
                share_after = _SHARE_SECONDS_AT_FIRST
            else:
                share_after = _SHARE_SECONDS
            slot = heapq.heappop(self._free_slots) if self._free_slots else len(self._running)
            # While there is other work for all, small parts would only cost tasks.
            takers = min(workers, -(-2 * workers // (len(self._queue) + len(self._running) + 1)))
            part_seconds = self._weight_left * pace / workers / 2 if pace else math.inf
            turn = Turn(slot, workers, share_after, takers, part_seconds, self._losses.crashes_of(items[0]))
            task = Task(items, turn, 2 * task_seconds, len(self._queue) + len(self._running) + 1 >= workers)
            self._running[self._executor.submit(task)] = task

    def _first_wave(self, workers: int) -> int:
        """Items that wait for a network take as long together as one does alone."""
        if not self.waits_on_network:
            return 1
        share = -(-len(self._queue) // (workers - len(self._running)))
        # A short second wave would wait as long again.
        return share if share <= 2 * NETWORK_THREADS else NETWORK_THREADS

    def _take(self, weight: float, at_least: int) -> list[Item]:
        items, queue = [self._queue.popleft()], self._queue
        limit = 1 if self._in_order or self._losses.crashes_of(items[0]) else _MAX_TASK_ITEMS
        weight -= items[0].weight
        while queue and len(items) < limit and not self._losses.crashes_of(queue[0]):
            if len(items) >= at_least and queue[0].weight > weight:
                break
            items.append(queue.popleft())
            weight -= items[-1].weight
        return items
