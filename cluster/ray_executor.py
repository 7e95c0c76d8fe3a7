"""Runs tasks on Ray."""

import os
import pickle
from collections import deque
from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np
import ray

from oncemap.cluster.connection import is_connected
from oncemap.cluster.failure import Failure, WorkerError
from oncemap.cluster.locality import Locality, preferring
from oncemap.cluster.nodes import Nodes
from oncemap.cluster.surroundings import Surroundings, surroundings_for
from oncemap.cluster.task import run_in_worker
from oncemap.cluster.work import Job, Placement, Report, Task, Worker

_GRACE_SECONDS = 2.0
# A machine takes a minute or so to start, and is worth it for this much work of each of its workers.
_SECONDS_FOR_A_NEW_WORKER = 30.0
_MIN_GROWTH = 8

_started: dict[bytes, Worker] = {}  # on a worker: the latest jobs, oldest first
_MAX_STARTED = 4  # The stages of a lazy plan take turns.


def run_on_worker(job_id: bytes, surroundings: Surroundings, shipment: Any, task: Task) -> Report:
    def get_worker() -> Worker:
        surroundings.adopt()
        if next(reversed(_started), None) != job_id:
            worker = _started.pop(job_id, None)
            while len(_started) >= _MAX_STARTED:
                del _started[next(iter(_started))]
            _started[job_id] = worker or pickle.loads(shipment).start()
        return _started[job_id]

    return run_in_worker(get_worker, task, surroundings)


@cache
def _remote_run() -> Any:
    # The scheduler retries, since it has to know of each death to find the row that causes them.
    return ray.remote(max_retries=0)(run_on_worker)


class RayExecutor:
    name = "ray"

    def __init__(self, job: Job, placement: Placement, is_embedded: bool) -> None:
        self._nodes = Nodes(placement.resources, is_embedded)
        self._nodes.check()
        # Ray hands an array to each task without copying it, so only the first on a worker pays.
        shipment = ray.put(np.frombuffer(pickle.dumps(job, protocol=5), np.uint8))
        self._job = (os.urandom(16), ray.put(surroundings_for(placement.variables, is_embedded)), shipment)
        self._remote = _remote_run().options(name="oncemap", **self._nodes.request)
        self._locality = placement.find_copies and Locality(self._nodes, placement.find_copies)
        self._next_node: str | None = None
        self._node_of: dict[Any, str | None] = {}

    def capacity(self, seconds_left: float) -> int:
        room = sum(self._nodes.slots().values())
        # Tasks that wait are what an autoscaler grows for, and they are gone with the job.
        wanted = int(seconds_left / _SECONDS_FOR_A_NEW_WORKER) * self._nodes.can_grow
        return max(1, room, min(wanted, room + max(room, _MIN_GROWTH)))

    def arrange(self, queue: deque[Any]) -> None:
        self._next_node = self._locality.arrange(queue, self._node_of.values()) if self._locality else None

    def submit(self, task: Task) -> Any:
        remote = self._remote
        if self._next_node:
            strategy = preferring(self._next_node)
            remote = _remote_run().options(name="oncemap", scheduling_strategy=strategy, **self._nodes.request)
        handle = remote.remote(*self._job, self._as_sent(task))
        self._node_of[handle] = self._next_node
        return handle

    def _as_sent(self, task: Task) -> Task:
        fills_cluster = task.fills_cluster and task.turn.workers >= sum(self._nodes.slots().values())
        return task._replace(fills_cluster=fills_cluster and self._nodes.request["num_cpus"] == 1)

    def next_done(self, handles: Sequence[Any], timeout: float) -> tuple[Any, Report] | None:
        done, _ = ray.wait(list(handles), timeout=timeout)
        if not done:
            self._nodes.check()
            return None
        del self._node_of[done[0]]
        return done[0], self._report_of(done[0])

    def _report_of(self, handle: Any) -> Report:
        errors = ray.exceptions
        try:
            report: Report = ray.get(handle)
            return report
        except errors.RayError as error:
            failure = Failure.of(WorkerError(f"A Ray worker could not finish its task: {error}"))
            self._nodes.recount()
            if isinstance(error, errors.NodeDiedError | errors.ObjectLostError) or getattr(error, "preempted", False):
                return Report([], 0, failure, lost="machine")
            has_died = isinstance(error, errors.WorkerCrashedError | errors.OutOfMemoryError | errors.RayActorError)
            return Report([], 0, failure, lost="process" if has_died else None)

    def close(self, handles: Sequence[Any]) -> None:
        # A stream that is still open when the program ends is closed after Ray.
        if not handles or not is_connected():
            return
        # Cancelling a task just as it starts or ends is a race inside Ray, so quick ones are left to finish.
        _, slow = ray.wait(list(handles), num_returns=len(handles), timeout=_GRACE_SECONDS)
        for handle in slow:
            ray.cancel(handle)
        if slow:
            # A cancelled task saves the rows that it has finished.
            ray.wait(slow, num_returns=len(slow), timeout=_GRACE_SECONDS)
