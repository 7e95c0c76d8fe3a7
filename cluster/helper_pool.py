"""Runs tasks in plain processes on this machine, for jobs that would be over before a private Ray had paid for itself.

They are new interpreters: a fork would hang in a library that has started threads, and `multiprocessing` would run the
user's script again.
"""

import atexit
import logging
import os
import pickle
import signal
import socket
import subprocess
import sys
import threading
import time
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from multiprocessing.connection import Connection, wait
from typing import Any

from oncemap.cluster.failure import Failure, WorkerError
from oncemap.cluster.helper import IDLE_SECONDS
from oncemap.cluster.machine import usable_memory, worker_variables
from oncemap.cluster.surroundings import surroundings_for
from oncemap.cluster.work import Job, Report, Task

_GRACE_SECONDS = 1.0
_WORKER_BYTES = 400 << 20
_MIN_SECONDS_EACH = 0.2  # of the work that is left
_SLOW_IMPORTS = ("pyarrow.compute", "pyarrow.csv", "pyarrow.parquet", "s3fs")
_CODE = "import sys; from oncemap.cluster.helper import serve; serve(*map(int, sys.argv[1:]))"


class _Helper:
    def __init__(self) -> None:
        ours, theirs = socket.socketpair()
        with ours, theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-c", _CODE, str(theirs.fileno()), str(os.getpid())],
                env={"OMP_NUM_THREADS": "1", **worker_variables()},
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # Ctrl-C is for the driver to handle.
            )
            self.connection = Connection(ours.detach())
        self.idle_since = 0.0
        _all(os.getpid()).add(self)

    def begin(self, shipment: bytes) -> None:
        """It answers once it has loaded the job."""

        def send() -> None:
            with suppress(OSError):
                self.connection.send((surroundings, libraries, log_levels, logging.root.manager.disable))
                self.connection.send_bytes(shipment)

        surroundings = surroundings_for((), is_embedded=True, workers_own=())
        libraries = [name for name in _SLOW_IMPORTS if name in sys.modules]
        loggers = {**logging.root.manager.loggerDict, "": logging.root}
        log_levels = {name: each.level for name, each in loggers.items() if isinstance(each, logging.Logger)}
        # It reads nothing until it has started.
        threading.Thread(target=send, daemon=True).start()

    def end(self) -> None:
        self.process.kill()
        self.process.wait()
        _all(os.getpid()).discard(self)


@cache
def _all(process_id: int) -> set[_Helper]:
    helpers: set[_Helper] = set()
    atexit.register(_end_all)
    return helpers


def _end_all() -> None:
    for helper in list(_all(os.getpid())):
        helper.end()


@cache
def _idle(process_id: int) -> list[_Helper]:
    return []


def has_idle_helpers() -> bool:
    return any(time.monotonic() - helper.idle_since < IDLE_SECONDS / 2 for helper in _idle(os.getpid()))


def _borrowed() -> _Helper:
    with suppress(IndexError):
        while time.monotonic() - (helper := _idle(os.getpid()).pop()).idle_since > IDLE_SECONDS / 2:
            helper.end()
        return helper
    return _Helper()


class HelperPool:
    name = "processes"

    def __init__(self, job: Job, limit: int) -> None:
        self._shipment = pickle.dumps(job, protocol=5)
        self._limit = min(limit, usable_memory() // (_WORKER_BYTES + 3 * len(self._shipment)))
        self._loading: list[_Helper] = []
        self._free: list[_Helper] = []
        self._busy: list[_Helper] = []
        self._cannot_start = False

    def is_ready(self, seconds_left: float, timeout: float) -> bool:
        """While the driver still works, on a core of its own. It starts the helpers."""
        self._grow(seconds_left, max(self._limit - 1, len(_idle(os.getpid())) + self._size))
        self._collect_loaded(timeout)
        return bool(self._free) and self._limit > 1

    @property
    def is_starting(self) -> bool:
        return bool(self._loading)

    @property
    def _size(self) -> int:
        return len(self._loading) + len(self._free) + len(self._busy)

    def _grow(self, seconds_left: float, limit: int) -> None:
        worth = max(int(seconds_left / _MIN_SECONDS_EACH), len(_idle(os.getpid())) + self._size, 1)
        while self._size < min(limit, self._limit, worth) and not self._cannot_start:
            try:
                self._loading.append(_borrowed())
            except OSError:
                self._cannot_start = True
            else:
                self._loading[-1].begin(self._shipment)

    def _collect_loaded(self, timeout: float | None) -> None:
        answered = wait([helper.connection for helper in self._loading], timeout) if self._loading else []
        for helper in [each for each in self._loading if each.connection in answered]:
            self._loading.remove(helper)
            try:
                helper.connection.recv()
                self._free.append(helper)
            except (EOFError, OSError):
                self._cannot_start = True
                helper.end()

    def capacity(self, seconds_left: float) -> int:
        self._grow(seconds_left, self._limit)
        self._collect_loaded(0 if self._free or self._busy else None)
        if not self._size:
            raise WorkerError("A worker process died, and no other could be started. Set ONCEMAP_EXECUTOR=inline.")
        return len(self._free) + len(self._busy)

    def arrange(self, queue: deque[Any]) -> None:
        pass

    def submit(self, task: Task) -> Any:
        self._busy.append(helper := self._free.pop())
        if self._loading:
            # It should leave them a part of a lone block.
            task = task._replace(
                turn=task.turn._replace(takers=self._size, share_after=min(task.turn.share_after, 0.05))
            )
        with suppress(OSError):  # If it has died, that shows when its answer is read.
            helper.connection.send(task._replace(fills_cluster=task.fills_cluster and self._size >= self._limit))
        return helper

    def next_done(self, handles: Sequence[Any], timeout: float) -> tuple[Any, Report] | None:
        answered = wait([helper.connection for helper in (*handles, *self._loading)], timeout)
        if (helper := next((each for each in handles if each.connection in answered), None)) is None:
            return None
        try:
            report, logged = helper.connection.recv()
            self._free.append(helper)
        except (EOFError, OSError):
            helper.end()
            error = WorkerError(f"A worker process died, with exit code {helper.process.returncode}.")
            report, logged = Report([], 0, Failure.of(error), lost="process"), []
        self._busy.remove(helper)
        for record in map(logging.makeLogRecord, logged):
            logging.getLogger(record.name).handle(record)
        return helper, report

    def close(self, handles: Sequence[Any]) -> None:
        if sys.is_finalizing():
            return
        for helper in self._busy:
            # It saves the rows that it has finished.
            helper.process.send_signal(signal.SIGINT)
        deadline = time.monotonic() + _GRACE_SECONDS
        for helper in self._busy:
            wait([helper.connection], max(deadline - time.monotonic(), 0))
            helper.end()
        for helper in self._loading:
            threading.Thread(target=_release, args=[helper, True], daemon=True).start()
        for helper in self._free:
            _release(helper, False)
        self._loading, self._free, self._busy = [], [], []


def _release(helper: _Helper, is_loading: bool) -> None:
    """The next step can use it."""
    with suppress(EOFError, OSError):
        if is_loading:
            helper.connection.recv()
        helper.connection.send(None)
        helper.idle_since = time.monotonic()
        _idle(os.getpid()).append(helper)
