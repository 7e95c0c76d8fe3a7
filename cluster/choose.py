"""Picks an executor for a job, and for `auto` changes to more processes once that pays."""

import os
import sys
import time
from collections import deque
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from oncemap.cluster import connection
from oncemap.cluster.inline import InlineExecutor
from oncemap.cluster.machine import usable_cpus
from oncemap.cluster.work import Executor, Job, Placement, Report, Task

if TYPE_CHECKING:
    from oncemap.cluster.helper_pool import HelperPool

# What each has to save to be worth starting. Helpers start on cores that are idle.
_HELPER_SECONDS, _IDLE_HELPER_SECONDS, _RAY_SECONDS = 0.4, 0.03, 4.0
_CLIENT_SECONDS = 0.8  # that a helper takes more, to import and make a bucket's client
_LONG_SECONDS = 300.0  # of all cores. Ray's start hardly shows in such a job, and it guards the machine's memory.
# An estimate from the first few rows is mostly warm-up.
_MIN_OBSERVED_SECONDS = 0.05
_MIN_OBSERVED_SECONDS_FOR_RAY = 0.4
_GLANCE_SECONDS = 0.1


def starts_on_ray(placement: Placement) -> bool:
    if placement.executor == "inline" or not connection.can_use_ray():
        return False
    return placement.executor == "ray" or connection.has_cluster(placement.address)


def choose_executor(job: Job, placement: Placement) -> Executor:
    if starts_on_ray(placement):
        return _on_ray(job, placement)
    may_grow = placement.executor == "auto" and connection.can_use_ray()
    return _GrowingExecutor(job, placement) if may_grow else InlineExecutor(job)


def _on_ray(job: Job, placement: Placement) -> Executor:
    is_embedded = connection.connect(placement.address)
    from oncemap.cluster.actor_pool import ActorPool
    from oncemap.cluster.ray_executor import RayExecutor

    return (ActorPool if placement.is_pooled else RayExecutor)(job, placement, is_embedded)


class _GrowingExecutor:
    """Works inline, and moves to helper processes or to an embedded Ray, which it starts meanwhile, once that pays."""

    _earlier_seconds = 0.0  # A program of many short steps gains from helpers too.

    def __init__(self, job: Job, placement: Placement) -> None:
        self._job, self._placement = job, placement
        self._current: Executor = InlineExecutor(job)
        self._helpers: HelperPool | None = None
        self._is_starting_ray = self._has_inline_task = False
        self._seconds = self._cpu_seconds = 0.0

    @property
    def name(self) -> str:
        return self._current.name

    def capacity(self, seconds_left: float) -> int:
        if (
            self.name == "inline"
            and not self._has_inline_task
            and seconds_left
            and self._seconds > _IDLE_HELPER_SECONDS
        ):
            self._current = self._better(seconds_left) or self._current
        return self._current.capacity(seconds_left)

    def _better(self, seconds_left: float) -> Executor | None:
        workers = min(_own_cpus(), self._placement.max_tasks or sys.maxsize)
        # A function with threads of its own may have the cores busy already.
        spare = 1 - max(self._cpu_seconds / self._seconds, 1) / workers
        is_long = seconds_left / workers > _LONG_SECONDS and not self._placement.is_streamed
        if self._is_starting_ray or (self._helpers is None and (is_long or self._placement.is_pooled)):
            saving = seconds_left * (1 - 1 / workers)
            self._is_starting_ray |= saving > _RAY_SECONDS and self._seconds > _MIN_OBSERVED_SECONDS_FOR_RAY
            # Connecting holds this thread up for about a second.
            is_ready = self._is_starting_ray and connection.start_embedded().is_ready() and saving > 1
            return _on_ray(self._job, self._placement) if is_ready else None
        if seconds_left * spare < _IDLE_HELPER_SECONDS or spare < 0.2:
            return None
        from oncemap.cluster.helper_pool import HelperPool, has_idle_helpers

        is_warm = has_idle_helpers()
        cost = _HELPER_SECONDS + _CLIENT_SECONDS * ("s3fs" in sys.modules)
        is_worth = (seconds_left + _GrowingExecutor._earlier_seconds) * spare > cost
        if self._helpers is None and (is_warm or (is_worth and self._seconds > _MIN_OBSERVED_SECONDS)):
            self._helpers = HelperPool(self._job, workers)
        is_ready = self._helpers is not None and self._helpers.is_ready(seconds_left, _IDLE_HELPER_SECONDS * is_warm)
        return self._helpers if is_ready else None

    def arrange(self, queue: deque[Any]) -> None:
        self._current.arrange(queue)

    def submit(self, task: Task) -> Any:
        self._has_inline_task = self.name == "inline"
        if self._has_inline_task and (not self._seconds or (self._helpers is not None and self._helpers.is_starting)):
            # A short task shows the speed soon, and lets helpers take over as soon as they are up.
            turn = task.turn._replace(share_after=min(task.turn.share_after, _GLANCE_SECONDS))
            task = task._replace(turn=turn, seconds=task.seconds if self._job.waits_on_network else _GLANCE_SECONDS)
        return self._current.submit(task)

    def next_done(self, handles: Sequence[Any], timeout: float) -> tuple[Any, Report] | None:
        began, cpu_began = time.perf_counter(), time.process_time()
        done = self._current.next_done(handles, timeout)
        if self._has_inline_task:
            self._seconds += time.perf_counter() - began
            self._cpu_seconds += time.process_time() - cpu_began
            self._has_inline_task = False
        return done

    def close(self, handles: Sequence[Any]) -> None:
        _GrowingExecutor._earlier_seconds += self._seconds * (self._seconds > _MIN_OBSERVED_SECONDS)
        self._current.close(handles)
        if self._helpers is not None and self._helpers is not self._current:
            self._helpers.close(())


def _own_cpus() -> int:
    """The ranks that torchrun starts on a host share it, and a DataLoader's workers have a core each."""
    processes = sys.modules.get("multiprocessing")
    if processes is not None and processes.current_process().daemon:
        return 1
    ranks = os.environ.get("LOCAL_WORLD_SIZE", "")
    return max(1, usable_cpus() // max(int(ranks) if ranks.isdigit() else 1, 1))
