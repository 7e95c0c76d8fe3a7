"""Finds the Ray to use: the program's own, one at an address, or an embedded one. Imports it only then."""

import atexit
import logging
import os
import signal
import socket
import sys
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from oncemap.cluster.embedded import EmbeddedRay

_CONNECT_SECONDS = 10

_lock = threading.RLock()
_embedded: "EmbeddedRay | None" = None
_embedded_job: Any = None
_is_forked = False


def _note_fork() -> None:
    global _is_forked
    _is_forked = _embedded is not None or is_connected()


os.register_at_fork(after_in_child=_note_fork)


def is_connected() -> bool:
    ray = sys.modules.get("ray")
    return hasattr(ray, "is_initialized") and bool(ray and ray.is_initialized())


def can_use_ray() -> bool:
    """A forked child cannot use its parent's connection; a task that waits for tasks can starve them."""
    if _is_forked:
        return False
    ray = sys.modules.get("ray")
    return not (ray and is_connected() and ray.get_runtime_context().worker.mode == ray.WORKER_MODE)


def has_cluster(address: str | None) -> bool:
    """Whether there is a Ray to use without starting one."""
    return is_connected() or bool(address or os.environ.get("RAY_ADDRESS"))


def start_embedded() -> "EmbeddedRay":
    """Returns at once, while it starts."""
    from oncemap.cluster.embedded import EmbeddedRay

    global _embedded
    with _lock:
        _embedded = _embedded or EmbeddedRay()
        return _embedded


def connect(address: str | None) -> bool:
    """Makes sure that this process is connected, and returns whether to the embedded Ray."""
    global _embedded_job
    with _lock:
        if not is_connected():
            address = address or os.environ.get("RAY_ADDRESS")
            if address and address != "local":
                _join(address)
            else:
                _embedded_job = _join_embedded(start_embedded())
        return _embedded_job is not None and _embedded_job is _core_worker()


def ships_its_folder() -> bool:
    """Whether the workers of a connected program run in a copy of its folder, less what was excluded."""
    return bool(sys.modules["ray"].get_runtime_context().runtime_env.get("working_dir"))


def _core_worker() -> Any:
    return getattr(sys.modules["ray"].get_runtime_context().worker, "core_worker", None)


def _join(address: str) -> None:
    host, _, port = address.rpartition("://")[2].rpartition(":")
    if port.isdigit():
        # Ray itself keeps trying for many minutes.
        try:
            socket.create_connection((host.strip("[]"), int(port)), _CONNECT_SECONDS).close()
        except OSError as error:
            raise ConnectionError(f"Nothing answers at the Ray address {host}:{port}: {error}") from None
    with _handlers_kept():
        import ray

        ray.init(address=address, logging_level=logging.WARNING)


def _join_embedded(embedded: "EmbeddedRay") -> Any:
    # Ray would otherwise answer SIGTERM with a stack dump.
    variables = {**embedded.variables, "RAY_DISABLE_FAILURE_SIGNAL_HANDLER": "1"}
    with _handlers_kept(), _environment(variables):
        import ray
        from ray._private import ray_constants
        from ray._raylet import AuthenticationTokenLoader, Config  # type: ignore[attr-defined]

        # For a program that imported Ray before these variables were set.
        ray_constants.ENABLE_RAY_CLUSTER = ray_constants.RAY_ENABLE_UV_RUN_RUNTIME_ENV = False
        Config.initialize("")
        AuthenticationTokenLoader.instance().reset_cache()
        ray.init(address=embedded.address(), logging_level=logging.ERROR)
    # Ray's own exit handler sleeps for half a second. Ours run first, and the head goes last.
    atexit.unregister(embedded.stop)
    atexit.register(embedded.stop)
    atexit.register(_disconnect, os.getpid())
    return _core_worker()


def _disconnect(owner: int) -> None:
    if os.getpid() == owner and is_connected() and _embedded_job is _core_worker():
        sys.modules["ray"].shutdown()


@contextmanager
def _handlers_kept() -> Iterator[None]:
    """Importing and starting Ray replaces the program's exception hook and SIGTERM handler."""
    excepthook, on_terminate = sys.excepthook, signal.getsignal(signal.SIGTERM)
    try:
        yield
    finally:
        sys.excepthook = excepthook
        if threading.current_thread() is threading.main_thread() and on_terminate is not None:
            signal.signal(signal.SIGTERM, on_terminate)


@contextmanager
def _environment(variables: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables:
            os.environ.pop(name, None)
        os.environ.update(before)
