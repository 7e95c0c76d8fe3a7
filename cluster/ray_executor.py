"""Runs tasks on Ray."""

import os
import pickle
import sys
import time
from collections.abc import Collection, Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import ray

from oncemap.cluster.failure import Failure, WorkerError
from oncemap.cluster.task import run_task
from oncemap.cluster.work import Job, Report, Task, Worker

_RECOUNT_SECONDS = 2.0
_GRACE_SECONDS = 2.0
_MAX_CRASH_RETRIES = 3
# Ray sets these for each worker.
_WORKERS_OWN = ("RAY_", "OMP_NUM_THREADS", "CUDA_VISIBLE_DEVICES")

_started: dict[bytes, Worker] = {}  # on a worker: the latest jobs, oldest first
_MAX_STARTED = 4  # The stages of a lazy plan take turns.
_adopted: list["_Surroundings"] = []
_replaced_variables: dict[str, str | None] = {}


class _Surroundings(NamedTuple):
    """What a worker would have inherited, had the driver started it just now."""

    variables: dict[str, str]
    directory: str | None = None  # These two only where the workers are the driver's own.
    import_path: list[str] | None = None

    def adopt(self) -> None:
        if _adopted[:1] == [self]:
            return
        _adopted[:] = [self]
        for name, value in _replaced_variables.items():
            _set_variable(name, value)
        _replaced_variables.clear()
        wanted: dict[str, str | None] = {**self.variables}
        if self.directory is not None and self.import_path is not None:
            os.chdir(self.directory)
            sys.path += [entry for entry in self.import_path if entry not in sys.path]
            wanted = {name: None for name in os.environ if not name.startswith(_WORKERS_OWN)} | wanted
        for name, value in wanted.items():
            if os.environ.get(name) != value:
                _replaced_variables[name] = os.environ.get(name)
                _set_variable(name, value)


def surroundings_for(variables: Collection[str], is_embedded: bool) -> _Surroundings:
    if not is_embedded:
        return _Surroundings({name: value for name, value in os.environ.items() if name in variables})
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")}
    return _Surroundings(inherited, os.getcwd(), sys.path)


def _set_variable(name: str, value: str | None) -> None:
    if value is None:
        os.environ.pop(name, None)
    else:
        os.environ[name] = value


def _run(job_id: bytes, surroundings: _Surroundings, shipment: Any, task: Task) -> Report:
    def get_worker() -> Worker:
        surroundings.adopt()
        if next(reversed(_started), None) != job_id:
            worker = _started.pop(job_id, None)
            while len(_started) >= _MAX_STARTED:
                del _started[next(iter(_started))]
            _started[job_id] = worker or pickle.loads(shipment).start()
        return _started[job_id]

    if "TOKENIZERS_PARALLELISM" not in surroundings.variables:
        # As Ray does for OpenMP: where every core has a task, a tokenizer's threads only get in each other's way.
        os.environ["TOKENIZERS_PARALLELISM"] = "false" if task.fills_cluster else "true"
    return run_task(get_worker, task, has_spare_cores=False)


@cache
def _remote_run() -> Any:
    return ray.remote(max_retries=_MAX_CRASH_RETRIES)(_run).options(name="oncemap")


class RayExecutor:
    name = "ray"

    def __init__(self, job: Job, variables: Collection[str], is_embedded: bool) -> None:
        self._job_id = os.urandom(16)
        # Ray hands an array to each task without copying it, so only the first on a worker pays.
        self._shipment = ray.put(np.frombuffer(pickle.dumps(job, protocol=5), np.uint8))
        self._surroundings = ray.put(surroundings_for(variables, is_embedded))
        self._cpus, self._counted_at = 0, -_RECOUNT_SECONDS

    def capacity(self, seconds_left: float) -> int:
        if time.monotonic() - self._counted_at > _RECOUNT_SECONDS:
            self._cpus = int(ray.cluster_resources().get("CPU", 0))
            self._counted_at = time.monotonic()
        # A cluster that has scaled to nothing needs a waiting task to scale up for.
        return max(1, self._cpus)

    def submit(self, task: Task) -> Any:
        task = task._replace(fills_cluster=task.fills_cluster and task.turn.workers >= self._cpus)
        return _remote_run().remote(self._job_id, self._surroundings, self._shipment, task)

    def next_done(self, handles: Sequence[Any], timeout: float) -> tuple[Any, Report] | None:
        done, _ = ray.wait(list(handles), timeout=timeout)
        if not done:
            return None
        try:
            return done[0], ray.get(done[0])
        except ray.exceptions.RayError as error:
            problem = WorkerError(f"A Ray worker could not finish its task: {error}")
            return done[0], Report([], 0, Failure.of(problem))

    def abandon(self, handles: Sequence[Any]) -> None:
        # Cancelling a task just as it starts or ends is a race inside Ray, so quick ones are left to finish.
        _, slow = ray.wait(list(handles), num_returns=len(handles), timeout=_GRACE_SECONDS)
        for handle in slow:
            ray.cancel(handle)
        if slow:
            # A cancelled task saves the rows that it has finished.
            ray.wait(slow, num_returns=len(slow), timeout=_GRACE_SECONDS)
