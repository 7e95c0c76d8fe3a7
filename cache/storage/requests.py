"""Requests to a remote store: several at once, again after a passing failure, and with errors that name the URL."""

import errno
import math
import os
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from itertools import count
from typing import Any, TypeVar

from oncemap.cache.storage.base import SourceChangedError, StorageError, public_url

T = TypeVar("T")
R = TypeVar("R")

MAX_CONNECTIONS = 64  # of one process
_FIRST_WAIT_SECONDS = 0.05
_MAX_WAIT_SECONDS = 8.0
_PATIENCE_SECONDS = 120.0  # with a store that has answered before
_FIRST_PATIENCE_SECONDS = 2.0  # More likely than an outage is a wrong address.
_IMPATIENCE_SECONDS = 0.3
_MAX_UNFINISHED_BYTES = 64 << 20
_PASSING_STATUSES = (408, 429, 500, 502, 503, 504)
_PASSING_CODES = ("RequestTimeout", "ConditionalRequestConflict")  # of S3, with the statuses 400 and 409
_CLIENT_LIBRARIES = ("botocore", "aiobotocore", "aiohttp", "huggingface_hub", "httpx", "gcsfs")
# By name, so that no client library has to be imported.
_NETWORK_ERRORS = frozenset(
    """ConnectionError TimeoutError HTTPClientError ClientConnectionError ClientPayloadError TransportError
    IncompleteReadError""".split()  # noqa: SIM905
)

_answered: set[str] = set()
_patience = ContextVar("patience", default=math.inf)
_unfinished = ContextVar[deque[tuple[Any, int]] | None]("unfinished", default=None)  # futures, with their bytes


@contextmanager
def impatiently() -> Iterator[None]:
    """For requests that the work can do without."""
    token = _patience.set(_IMPATIENCE_SECONDS)
    try:
        yield
    finally:
        _patience.reset(token)


def request(action: str, url: str, send: Callable[[], T]) -> T:
    """Raises FileNotFoundError only where the store said that there is no such file."""
    store, began = "/".join(url.split("/")[:3]), time.monotonic()
    for attempt in count():
        try:
            result = send()
        except Exception as error:
            status = _status_of(error)
            if status is not None:
                _answered.add(store)
            patience = min(_PATIENCE_SECONDS if store in _answered else _FIRST_PATIENCE_SECONDS, _patience.get())
            if not _is_passing(error, status) or time.monotonic() - began > patience:
                # The client's own error is dropped, since its request may hold credentials.
                raise _explained(error, status, action, url) from None
        else:
            _answered.add(store)
            return result
        # The global generator is not used for the jitter: its state is part of keys.
        time.sleep(min(_FIRST_WAIT_SECONDS * 2**attempt, _MAX_WAIT_SECONDS) * (0.5 + os.urandom(1)[0] / 512))
    raise AssertionError


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__


def _status_of(error: BaseException) -> int | None:
    for cause in _causes(error):
        response = getattr(cause, "response", None)
        if isinstance(response, dict):
            return int(response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)) or None
        if isinstance(status := getattr(response, "status_code", None) or getattr(cause, "status", None), int):
            return status
    return None


def _is_passing(error: BaseException, status: int | None) -> bool:
    if status is not None:
        return status in _PASSING_STATUSES or any(code in str(e) for e in _causes(error) for code in _PASSING_CODES)
    kinds = {kind.__name__ for cause in _causes(error) for kind in type(cause).__mro__}
    # botocore reports a header that cannot be sent, such as a token with a newline, as a failure of the network.
    is_malformed = isinstance(getattr(error, "kwargs", {}).get("error"), ValueError)
    if is_malformed or "OfflineModeIsEnabled" in kinds or any("SSL" in kind for kind in kinds):
        return False
    return getattr(error, "errno", None) == errno.EBUSY or not kinds.isdisjoint(_NETWORK_ERRORS)


def _explained(error: Exception, status: int | None, action: str, url: str) -> Exception:
    kind, cause = type(error), list(_causes(error))[-1]
    if isinstance(error, SourceChangedError) or (status == 412 and action == "read"):
        return SourceChangedError.at(url)
    # The HTTP filesystem reports any failure as a missing file.
    is_disguised = kind is FileNotFoundError and type(cause).__module__.startswith("aiohttp")
    problem = public_url(f"Cannot {action} {url}: {cause if is_disguised else error}")
    if status in (401, 403) or kind is PermissionError or "Credentials" in kind.__name__:
        where = "the AWS_* variables" if url.startswith("s3") else "the token"
        return PermissionError(f"{problem}\nAccess was refused. Check storage_options, {where} and the policy.")
    if status == 404 or (kind is FileNotFoundError and not is_disguised):
        return FileNotFoundError(problem)
    if status == 412 or kind is FileExistsError:
        return FileExistsError(problem)
    return (
        StorageError(problem) if isinstance(error, OSError) or kind.__module__.startswith(_CLIENT_LIBRARIES) else error
    )


@cache
def _pool(process_id: int) -> Any:
    from concurrent.futures import ThreadPoolExecutor

    return ThreadPoolExecutor(MAX_CONNECTIONS, "oncemap-request")


def at_once(send: Callable[[T], R], items: Sequence[T]) -> list[R]:
    """`send` must not call this itself, or the threads could all wait for each other."""
    return list(map(send, items) if len(items) < 2 else _pool(os.getpid()).map(send, items))


def aside(send: Callable[[], object]) -> None:
    """For a request that the work can do without. Nothing waits for it, or learns of its failure."""
    _pool(os.getpid()).submit(impatiently()(send))


@contextmanager
def overlapping() -> Iterator[None]:
    """Within it, `soon` does not wait. Its end does, and raises the first failure."""
    token = _unfinished.set(unfinished := deque[tuple[Any, int]]())
    try:
        yield
    finally:
        _unfinished.reset(token)
        errors = [future.exception() for future, _ in unfinished]
    if error := next(filter(None, errors), None):
        raise error


def soon(send: Callable[[], object], nbytes: int = 0) -> None:
    """For a request that nothing depends on until the end of `overlapping`. Outside of that, it is sent at once."""
    if (unfinished := _unfinished.get()) is None:
        send()
        return
    while unfinished and nbytes + sum(size for _, size in unfinished) > _MAX_UNFINISHED_BYTES:
        unfinished.popleft()[0].result()
    unfinished.append((_pool(os.getpid()).submit(send), nbytes))
