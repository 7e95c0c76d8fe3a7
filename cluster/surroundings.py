"""Gives a worker what it would have inherited, had the driver started it just now."""

import decimal
import os
import sys
import time
from collections.abc import Collection
from typing import Any, NamedTuple

_GPUS = "CUDA_VISIBLE_DEVICES"
SET_BY_RAY = ("RAY_", _GPUS)  # for each of its workers

_adopted: list["Surroundings"] = []
_replaced_variables: dict[str, str | None] = {}


class Surroundings(NamedTuple):
    variables: dict[str, str]
    recursion_limit: int
    decimal_context: dict[str, Any]
    directory: str | None = None  # These two only where the workers are the driver's own.
    import_path: list[str] | None = None
    workers_own: tuple[str, ...] = ()  # how the names of those variables begin

    def adopt(self) -> None:
        if _adopted[:1] == [self]:
            return
        _adopted[:] = [self]
        sys.setrecursionlimit(self.recursion_limit)
        decimal.setcontext(decimal.Context(**self.decimal_context))
        for name, value in _replaced_variables.items():
            _set_variable(name, value)
        _replaced_variables.clear()
        wanted: dict[str, str | None] = {**self.variables}
        if self.directory is not None and self.import_path is not None:
            os.chdir(self.directory)
            sys.path += [entry for entry in self.import_path if entry not in sys.path]
            kept = (*self.workers_own, "OMP_NUM_THREADS")
            wanted = {name: None for name in os.environ if not name.startswith(kept)} | wanted
        for name, value in wanted.items():
            if os.environ.get(name) != value:
                _replaced_variables[name] = os.environ.get(name)
                _set_variable(name, value)
        time.tzset()


def surroundings_for(
    variables: Collection[str], is_embedded: bool, workers_own: tuple[str, ...] = SET_BY_RAY
) -> Surroundings:
    context = decimal.getcontext()
    rules = {name: getattr(context, name) for name in ("prec", "rounding", "Emin", "Emax", "capitals", "clamp")}
    settings = sys.getrecursionlimit(), rules | {"traps": [signal for signal, is_on in context.traps.items() if is_on]}
    if not is_embedded:
        named = {name: value for name, value in os.environ.items() if name in variables and name != _GPUS}
        return Surroundings(named, *settings)
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(workers_own)}
    return Surroundings(inherited, *settings, os.getcwd(), sys.path, workers_own)


def _set_variable(name: str, value: str | None) -> None:
    if value is None:
        os.environ.pop(name, None)
    else:
        os.environ[name] = value
