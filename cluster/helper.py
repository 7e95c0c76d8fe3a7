"""A helper process: it does the tasks of one job at a time, and ends with the program that started it."""

import logging
import os
import pickle
import sys
import threading
import time
from contextlib import suppress
from importlib import import_module
from logging.handlers import QueueHandler
from multiprocessing.connection import Connection
from queue import SimpleQueue

from oncemap.cluster.task import run_in_worker

IDLE_SECONDS = 30.0  # It ends after so long without a job.
_PLAIN = (type(None), bool, int, float, str)


def serve(descriptor: int, driver: int) -> None:
    threading.Thread(target=_end_with, args=[driver], daemon=True).start()
    connection = Connection(descriptor)
    with suppress(EOFError, OSError, KeyboardInterrupt):
        while connection.poll(IDLE_SECONDS):
            _serve_job(connection)
    os._exit(0)


def _serve_job(connection: Connection) -> None:
    surroundings, libraries, log_levels, disabled_level = connection.recv()
    surroundings.adopt()
    records = SimpleQueue[logging.LogRecord]()
    logging.root.handlers = [QueueHandler(records)]
    logging.disable(disabled_level)
    for name, level in log_levels.items():
        logging.getLogger(name).setLevel(level)
    try:
        for name in libraries:
            import_module(name)
        job = pickle.loads(connection.recv_bytes())
        job.warm_up()
        worker = job.start()
    except Exception:
        # The driver goes on by itself, and reports the error if it meets it too.
        os._exit(1)
    connection.send(None)
    while (task := connection.recv()) is not None:
        report = run_in_worker(lambda: worker, task, surroundings)
        sys.stdout.flush()
        connection.send((report, [_portable(records.get()) for _ in range(records.qsize())]))


def _portable(record: logging.LogRecord) -> dict[str, object]:
    """What was passed as `extra` may not pickle."""
    return {name: value if type(value) in _PLAIN else str(value) for name, value in vars(record).items()}


def _end_with(driver: int) -> None:
    while os.getppid() == driver:
        time.sleep(0.5)
    os._exit(0)
