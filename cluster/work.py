"""The contract between the code that has work to do and the executors that do it."""

import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

from oncemap.cluster.failure import Failure


class Turn(NamedTuple):
    """What a worker is told along with its items."""

    slot: int  # Tasks that run at the same time have different slots, counted from 0.
    workers: int  # How many tasks can run at once.
    share_after: float  # Seconds after which a slow item should hand back its rest, for others to take.


class Worker(Protocol):
    def run(self, item: Any, turn: Turn) -> Any:
        """Does one item. It may be called again for the same item if its process dies."""

    def describe(self, error: BaseException) -> Failure: ...


class Job(Protocol):
    """Picklable. It is sent once, and started once in each process that gets some of its items."""

    def start(self) -> Worker: ...


class Task(NamedTuple):
    items: Sequence[Any]
    turn: Turn
    seconds: float  # No further item is begun after this long.


class Report(NamedTuple):
    results: list[Any]  # for the leading items
    seconds: float
    failure: Failure | None = None  # of the item after those


class Executor(Protocol):
    """Runs the tasks of one job."""

    @property
    def name(self) -> str: ...

    def capacity(self, seconds_left: float) -> int:
        """How many tasks it can run at once, now. It may grow, given the worker-seconds that are left."""

    def submit(self, task: Task) -> Any:
        """Returns a hashable handle."""

    def next_done(self, handles: Sequence[Any], timeout: float) -> tuple[Any, Report] | None: ...

    def abandon(self, handles: Sequence[Any]) -> None: ...


def run_task(get_worker: Callable[[], Worker], task: Task) -> Report:
    try:
        worker = get_worker()
    except Exception as error:
        return Report([], 0, Failure.of(error))
    results = []
    start = time.perf_counter()
    for item in task.items:
        try:
            results.append(worker.run(item, task.turn))
        except (Exception, SystemExit) as error:
            return Report(results, time.perf_counter() - start, worker.describe(error))
        if time.perf_counter() - start > task.seconds:
            break
    return Report(results, time.perf_counter() - start)
