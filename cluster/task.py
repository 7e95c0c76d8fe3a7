"""Runs one task, wherever it is."""

import os
import socket
import time
from collections import deque
from collections.abc import Callable, Generator, Sequence
from contextlib import closing
from typing import TYPE_CHECKING, Any

from oncemap.cluster.failure import Failure
from oncemap.cluster.surroundings import Surroundings
from oncemap.cluster.work import Item, Report, Task, Worker

if TYPE_CHECKING:
    from concurrent.futures import Executor

NETWORK_THREADS = 16
# Fresh memory is slow, so little is held beyond what keeps a core fed.
_MAX_BYTES_AHEAD, _MAX_BYTES_OF_TWO = 64 << 20, 128 << 20


def run_in_worker(get_worker: Callable[[], Worker], task: Task, surroundings: Surroundings) -> Report:
    """In a process that has one core, and is not the user's."""
    if "TOKENIZERS_PARALLELISM" not in surroundings.variables:
        # As Ray does for OpenMP: where every core has a task, a tokenizer's threads only get in each other's way.
        os.environ["TOKENIZERS_PARALLELISM"] = "false" if task.fills_cluster else "true"
    return run_task(get_worker, task._replace(turn=task.turn._replace(is_disposable=True)), has_spare_cores=False)


def run_task(get_worker: Callable[[], Worker], task: Task, has_spare_cores: bool) -> Report:
    try:
        worker = get_worker()
    except Exception as error:
        return Report([], 0, Failure.of(error))
    threads = NETWORK_THREADS if worker.waits_on_network else int(has_spare_cores)
    results: list[Any] = []
    start, origin = time.perf_counter(), (f"{socket.gethostname()}:{os.getpid()}", time.time())
    # These are no generators, which would turn a function's StopIteration into another error.
    run = _overlapped if threads and len(task.items) > 1 else _one_by_one
    try:
        run(worker, task, threads, start + task.seconds, results)
    except (Exception, SystemExit) as error:
        return Report(results, time.perf_counter() - start, worker.describe(error), *origin)
    return Report(results, time.perf_counter() - start, None, *origin)


def _one_by_one(worker: Worker, task: Task, threads: int, deadline: float, results: list[Any]) -> None:
    for item in task.items:
        results.append(worker.run(worker.prepare(item), task.turn)())
        if time.perf_counter() > deadline:
            return


def _overlapped(worker: Worker, task: Task, threads: int, deadline: float, results: list[Any]) -> None:
    from concurrent.futures import Future, ThreadPoolExecutor

    storing: deque[Future[Any]] = deque()
    seconds_running = 0.0

    def collect_down_to(count: int) -> None:
        while len(storing) > count:
            # A failure stays in place, so that no later result is reported past it.
            results.append(storing[0].result())
            storing.popleft()

    with (
        ThreadPoolExecutor(2 * threads, "oncemap") as pool,
        closing(_prepared_ahead(worker, task.items, pool, threads, deadline)) as ahead,
    ):
        try:
            for prepared in ahead:
                began = time.perf_counter()
                storing.append(pool.submit(worker.run(prepared, task.turn)))
                seconds_running += time.perf_counter() - began
                collect_down_to(threads)
                # What is prepared would have to be prepared again, so it is given up only where running it is slow.
                if seconds_running > task.seconds:
                    break
        finally:
            # Also after a failure, since the items before it are finished.
            collect_down_to(0)


def _has_room(items_ahead: int, bytes_with_another: int) -> bool:
    return not items_ahead or bytes_with_another <= (_MAX_BYTES_OF_TWO if items_ahead == 1 else _MAX_BYTES_AHEAD)


def _prepared_ahead(
    worker: Worker, items: Sequence[Item], pool: "Executor", limit: int, deadline: float
) -> Generator[Any, None, None]:
    waiting, ahead, nbytes = deque(items), deque[Any](), 0
    try:
        while waiting or ahead:
            while waiting and len(ahead) <= limit and _has_room(len(ahead), nbytes + waiting[0].nbytes):
                item = waiting.popleft()
                ahead.append((item, pool.submit(worker.prepare, item)))
                nbytes += item.nbytes
            prepared = ahead[0][1].result()
            nbytes -= ahead.popleft()[0].nbytes
            yield prepared
            if time.perf_counter() > deadline:
                waiting.clear()
    finally:
        for _, future in ahead:
            if not future.cancel() and future.exception() is None:
                worker.discard(future.result())
