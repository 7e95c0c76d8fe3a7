"""How to copy the objects that pickle refuses, names or breaks, although the fingerprint takes them."""

import copyreg
import functools
import os
import struct
import sys
import threading
import uuid
from collections.abc import Callable, Iterable
from inspect import isbuiltin
from types import ModuleType
from typing import Any

from oncemap.cache.fingerprint import libraries, rules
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
    if "threading.Condition" in names:
        return type(value), (value._lock,)
    if "contextlib._GeneratorContextManagerBase" in names and hasattr(value, "args"):
        return type(value), (value.func, value.args, value.kwds)
    if "json.decoder.JSONDecoder" in names:
        return _new_object, (type(value),), rules.decoder_state(value), None, None, _set_up_decoder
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
    if names[0] == "tokenizers.Tokenizer" and value.encode_special_tokens:
        return (*value.__reduce_ex__(5)[:3], None, None, _set_up_tokenizer)
    if names[0] == "spacy.vocab.Vocab" and (changed := libraries.changed_stop_words(value)):
        return (*copyreg.dispatch_table[type(value)](value), changed, None, None, _set_stop_words)
    if names[0] == "builtins.object":
        return _by_name(value, sys.modules.copy())
    return _reduce_library_object(value, names)


def _reduce_library_object(value: Any, names: tuple[str, ...]) -> Reduction | None:
    kind, state = type(value), getattr(value, "__dict__", None)
    if type(state) is not dict or not library_version(kind.__module__):
        return None
    if not state:
        return _by_name(value, [kind.__module__])
    if any(name in libraries.JITTED for name in names):
        # With its own id, loading in this process would give the program's function back.
        return _call, (kind._rebuild, value._reduce_states() | {"uuid": str(uuid.uuid4())})
    if any(name in libraries.DISTRIBUTIONS for name in names) and rules.global_generator(value.random_state):
        build, arguments, state = value.__reduce_ex__(5)[:3]
        return build, arguments, state | {"_random_state": _NumpysGenerator()}
    # Pickle would take a wrapper for its name in the user's module, and call a Template's __new__ without arguments.
    is_wrapper = "__wrapped__" in state and not library_version(state.get("__module__"))
    is_compiled = any("__new__" in vars(base) and isbuiltin(base.__new__) for base in kind.__mro__[:-1])
    if (
        (is_wrapper and not is_compiled)
        or names[0] == "jinja2.environment.Template"
        or libraries.is_parametrized(value)
    ):
        return _new_object, (kind,), state, None, None, _update_state
    return None


def _by_name(sentinel: object, modules: Iterable[str]) -> Reduction | None:
    """A copy of a library's sentinel, such as dataclasses.MISSING, would fail every `is`."""
    for module in modules:
        # A look at a lazy module would load it.
        members = vars(found) if type(found := sys.modules.get(module)) is ModuleType else {}
        name = next((name for name, member in list(members.items()) if member is sentinel), None)
        if name is not None and library_version(module):
            return getattr, (sys.modules[module], name)
    return None


class _NumpysGenerator:
    """Loads as the global one, which is seeded for each row."""

    def __reduce__(self) -> Reduction:
        return getattr, (sys.modules["numpy.random.mtrand"], "_rand")


def _set_up_decoder(decoder: Any, state: dict[str, Any]) -> None:
    vars(decoder).update(state, memo={})
    decoder.scan_once = sys.modules["json.scanner"].make_scanner(decoder)


def _set_up_tokenizer(tokenizer: Any, state: bytes) -> None:
    tokenizer.__setstate__(state)
    tokenizer.encode_special_tokens = True


def _set_stop_words(vocab: Any, changed: list[tuple[str, bool]]) -> None:
    for word, is_stop in changed:
        vocab[word].is_stop = is_stop


def _call(function: Callable[..., Any], keywords: dict[str, Any]) -> Any:
    return function(**keywords)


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
