"""Carries an exception from a worker to the driver, with its type, causes and traceback."""

import io
import pickle
from collections.abc import Sequence
from contextlib import suppress
from types import TracebackType
from typing import Any, NamedTuple


class WorkerError(RuntimeError):
    """A worker died, or raised something that the driver cannot rebuild."""


class Failure(NamedTuple):
    pickled: bytes
    summary: str
    detail: Any = None  # for whoever made the job

    @classmethod
    def of(cls, error: BaseException, classes: Sequence[type] = (), detail: Any = None) -> "Failure":
        """`classes` are the worker's copies of the user's classes; each travels as its position."""
        import traceback

        import cloudpickle
        from tblib.pickling_support import pickle_exception, pickle_traceback

        class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
            def persistent_id(self, value: object) -> int | None:
                return next((at for at, kind in enumerate(classes) if kind is value), None)

            def reducer_override(self, value: object) -> Any:
                if isinstance(value, TracebackType):
                    return pickle_traceback(value)
                if isinstance(value, BaseException):
                    return pickle_exception(value)
                return super().reducer_override(value)

        summary = "".join(traceback.format_exception(error))
        for is_bare in (False, True):
            with suppress(Exception):
                stream = io.BytesIO()
                Pickler(stream).dump(_bare_copy(error) if is_bare else error)
                return cls(stream.getvalue(), summary, detail)
        return cls(b"", summary, detail)

    def rebuild(self, classes: Sequence[type] = ()) -> BaseException:
        """`classes` are the originals, so that the user's `except` clauses match."""

        class Unpickler(pickle.Unpickler):
            def persistent_load(self, position: Any) -> type:
                return classes[int(position)]

        with suppress(Exception):
            error: BaseException = Unpickler(io.BytesIO(self.pickled)).load()
            return error
        return WorkerError(f"A worker raised an exception that cannot be rebuilt here:\n{self.summary}")


def _bare_copy(error: BaseException) -> BaseException:
    """The same type and message, without attributes, which may hold a socket or the like."""
    copy = type(error).__new__(type(error))
    copy.args = (str(error),)
    return copy.with_traceback(error.__traceback__)
