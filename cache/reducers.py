"""How to copy the objects that pickle refuses, names or breaks, although the fingerprint takes them."""

import functools
import os
import struct
import sys
import threading
from collections.abc import Callable
from typing import Any

from oncemap.cache.fingerprint import rules
from oncemap.cache.fingerprint.origins import is_library_name, library_version

Reduction = tuple[Any, ...]

_NEW_LOCKS: dict[str, Callable[[], Any]] = {"_thread.lock": threading.Lock, "_thread.RLock": threading.RLock}


def reduce_special(value: Any) -> Reduction | None:
    names = rules.type_names(type(value))
    if names[0] in _NEW_LOCKS:
        return _new_lock, (names[0],)
    if names[0] == "functools._lru_cache_wrapper" and not is_library_name(value):
        return _memoise, (value.__wrapped__, value.cache_parameters(), rules.settings_in(value))
    if any(name in rules.PROGRESS_BARS for name in names):
        return _silent_progress_bar, ()
    if any(name in rules.LOCKS for name in names):
        return type(value), (getattr(value, "_initial_value", 64),) if "threading.Semaphore" in names else ()
    if "_thread._local" in names:
        return type(value), (), vars(value), None, None, _update_state
    if names[0] == "loguru._logger.Logger":
        return getattr, (sys.modules["loguru"], "logger")
    if "rich.console.Console" in names:
        kind: Any = type(value)
        return functools.partial(kind, quiet=value.quiet, stderr=value.stderr), ()
    if names[0] == "pydantic._internal._validate_call.ValidateCallWrapper":
        return type(value), (value.function, value.config_wrapper.config_dict, value.validate_return, None)
    if names[0] == "_struct.Struct":
        return struct.Struct, (value.format,)
    if names[0] == "weakref.ReferenceType":
        return functools.partial, (same, value())
    if value is os.environ:
        return getattr, (os, "environ")
    if names[0] in ("builtins.method", "builtins.builtin_function_or_method"):
        if module := rules.global_generator(value.__self__):
            return getattr, (sys.modules[module], value.__name__)
        if value.__self__ is os.environ:
            return getattr, (os.environ, value.__name__)
        # Its `__dict__` is that of its function, which may be a decorator's wrapper.
        return None
    return _reduce_library_object(value)


def _reduce_library_object(value: Any) -> Reduction | None:
    kind, state = type(value), getattr(value, "__dict__", None)
    if type(state) is not dict or not library_version(kind.__module__):
        return None
    if not state:
        # A copy of a sentinel, such as dataclasses.MISSING, would fail every `is`.
        module = sys.modules.get(kind.__module__)
        name = next((name for name, member in getattr(module, "__dict__", {}).items() if member is value), None)
        return None if name is None else (getattr, (module, name))
    # Pickle would take the first for its name in the user's module, and call the second's __new__ without arguments.
    is_wrapper = "__wrapped__" in state and not library_version(state.get("__module__"))
    if is_wrapper or (kind.__module__ == "jinja2.environment" and kind.__name__ == "Template"):
        return _new_object, (kind,), state, None, None, _update_state
    return None


def _new_object(kind: type) -> Any:
    return object.__new__(kind)


def _update_state(target: Any, state: dict[str, Any]) -> None:
    vars(target).update(state)


def _new_lock(kind: str) -> Any:
    return _NEW_LOCKS[kind]()


def _memoise(function: Callable[..., Any], parameters: dict[str, Any], settings: tuple[Any, ...]) -> Any:
    return functools.lru_cache(**parameters)(functools.wraps(function)(lambda: settings[0]) if settings else function)


def _silent_progress_bar() -> Any:
    from tqdm import tqdm

    return tqdm(disable=True)


def same(value: Any) -> Any:
    return value
