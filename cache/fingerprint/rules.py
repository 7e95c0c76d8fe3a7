"""How to hash the types for which pickle's view is missing, unstable or slow. One rule for each."""

import os
import sys
from collections.abc import Callable
from dataclasses import is_dataclass
from enum import Enum
from pathlib import PurePath
from types import ModuleType
from typing import Any, NamedTuple, TypeVar

from oncemap.cache.fingerprint.code import parameter_names
from oncemap.cache.fingerprint.origins import is_library_name, library_version

T = TypeVar("T")
Essence = tuple[Any, ...]
Rule = Callable[[Any], Essence | None]


class Named(NamedTuple):
    """Something that a library's version and a name say all about."""

    module: str
    name: str


class IfMentioned(NamedTuple):
    """A value that counts only if the hashed code has one of `words` as an attribute or a string."""

    words: tuple[str, ...]
    get: Callable[..., Any]
    if_introspected: bool = False  # or if it uses `inspect` and the like
    if_keywords_spread: bool = False  # or if it passes on keywords that cannot be seen
    is_indirect: bool = False  # Nothing else refers to the value, so it has to be sent along.


# By qualified name, so that no library is imported for the sake of its rule.
_BUILT_IN: dict[str, Rule] = {}
_REGISTERED: dict[type, Callable[[Any], object]] = {}

# Their state never decides a row.
LOCKS = ("_thread.lock", "_thread.RLock", "threading.Condition", "threading.Semaphore", "threading.Event")
PROGRESS_BARS = ("tqdm.std.tqdm",)
_SETTING_TYPES = (type(None), int, float, str, bytes, PurePath, Enum)
_MAX_SETTINGS = 1000


def register_fingerprint(kind: type[T], describe: Callable[[T], object]) -> None:
    """Hashes instances of `kind` and its subclasses by their class and `describe(instance)`, not their state.

    A class of your own can define a method `__fingerprint__(self)` to the same effect.
    """
    _REGISTERED[kind] = describe


def type_names(kind: type) -> tuple[str, ...]:
    return tuple(f"{base.__module__}.{base.__qualname__}" for base in kind.__mro__)


def has_rule(kind: type) -> bool:
    return _hook_for(kind) is not None or any(name in _BUILT_IN for name in type_names(kind))


def essence(value: Any, with_hooks: bool = True) -> Essence | None:
    """The values to hash in the object's place, or None if there is no rule for it."""
    kind: Any = type(value)
    if with_hooks and (hook := _hook_for(kind)):
        return (kind, hook(value))
    for name in type_names(kind):
        if name in _BUILT_IN and (found := _BUILT_IN[name](value)) is not None:
            return (name, *found)
    return None


def _hook_for(kind: type) -> Callable[[Any], object] | None:
    registered = (_REGISTERED[base] for base in kind.__mro__ if base in _REGISTERED)
    return next(registered, None) or getattr(kind, "__fingerprint__", None)


def rule(*names: str) -> Callable[[Rule], Rule]:
    def add(rule: Rule) -> Rule:
        _BUILT_IN.update(dict.fromkeys(names, rule))
        return rule

    return add


@rule(
    *LOCKS, *PROGRESS_BARS, "logging.Logger", "logging.LoggerAdapter", "loguru._logger.Logger", "rich.console.Console"
)
def _stateless(value: Any) -> Essence:
    return ()


@rule("_io._IOBase", "io.IOBase")
def _standard_stream(stream: Any) -> Essence | None:
    return () if stream in (sys.stdout, sys.stderr) else None


@rule("os._Environ")
def _environment(environment: Any) -> Essence | None:
    # The variables that are read count as inputs; the others do not count.
    return (Named("os", "environ"),) if environment is os.environ else None


def global_generator(value: object) -> str | None:
    """The module whose functions draw from this random generator, if any."""
    if value is getattr(sys.modules.get("random"), "_inst", ...):
        return "random"
    return "numpy.random" if value is getattr(sys.modules.get("numpy.random.mtrand"), "_rand", ...) else None


@rule("builtins.method", "builtins.builtin_function_or_method")
def _method(method: Any) -> Essence:
    owner = method.__self__
    if module := global_generator(owner):
        return (Named(module, method.__name__),)
    if hasattr(method, "__func__"):
        return (method.__func__, owner)
    if owner is None or isinstance(owner, ModuleType) or type(owner).__name__ == "PyCapsule":
        return (Named(method.__module__ or "builtins", method.__qualname__),)
    return (method.__name__, owner)


def is_single_dispatch(function: Any) -> bool:
    return bool(function.__code__.co_qualname == "singledispatch.<locals>.wrapper")


@rule("builtins.function")
def _single_dispatch(function: Any) -> Essence | None:
    return (dict(function.registry),) if is_single_dispatch(function) else None


@rule("functools._lru_cache_wrapper")
def _memoised(wrapper: Any) -> Essence:
    if is_library_name(wrapper):
        return (Named(wrapper.__module__, wrapper.__qualname__),)
    return (wrapper.__wrapped__, *settings_in(wrapper))


def settings_in(wrapper: Any) -> tuple[Any, ...]:
    """What a getter under `functools.cache` holds, if that is settings, which the program may have changed since."""
    code = getattr(wrapper.__wrapped__, "__code__", None)
    if code is None or parameter_names(code) or not wrapper.cache_info().currsize:
        return ()
    members = [settings := wrapper()]
    for member in members:
        if isinstance(member, dict | list | set | tuple) and len(members) + len(member) <= _MAX_SETTINGS:
            members += member.values() if isinstance(member, dict) else member
        elif not isinstance(member, _SETTING_TYPES):
            if not _is_record(member):
                return ()
            members.append(vars(member))
    return (settings,) if isinstance(settings, dict) or _is_record(settings) else ()


def _is_record(value: Any) -> bool:
    """An object that is there for its fields."""
    kind = type(value)
    is_declared = is_dataclass(kind) or hasattr(kind, "__pydantic_fields__") or kind.__name__.endswith("Namespace")
    is_bare = kind.__bases__ == (object,) and not any(
        callable(member) for name, member in vars(kind).items() if not name.startswith("__")
    )
    return hasattr(value, "__dict__") and (is_declared or (is_bare and not library_version(kind.__module__)))


@rule("builtins.staticmethod", "builtins.classmethod")
def _decorated_method(method: Any) -> Essence:
    return (type(method), method.__func__)


@rule("builtins.property")
def _property(value: Any) -> Essence:
    return (type(value), value.fget, value.fset, value.fdel)


@rule("functools.cached_property")
def _cached_property(value: Any) -> Essence:
    return (value.func,)


@rule("builtins.mappingproxy", "weakref.WeakKeyDictionary", "weakref.WeakValueDictionary")
def _mapping_view(mapping: Any) -> Essence:
    return (dict(mapping),)


@rule("builtins.dict_keys", "builtins.dict_values", "builtins.dict_items")
def _dict_view(view: Any) -> Essence:
    return (list(view),)


@rule("weakref.ReferenceType")
def _weak_reference(reference: Any) -> Essence:
    return (reference(),)


@rule("_thread._local")
def _thread_local(local: Any) -> Essence:
    return (type(local), vars(local))


@rule("builtins.memoryview")
def _memory(view: Any) -> Essence:
    return (view.format, view.shape, view.tobytes())


@rule("_struct.Struct")
def _struct(packer: Any) -> Essence:
    return (packer.format,)


@rule("contextlib._GeneratorContextManagerBase")
def _unentered_context(manager: Any) -> Essence | None:
    """As a decorator, it makes a new generator for each call."""
    return (type(manager), manager.func, manager.args, manager.kwds) if hasattr(manager, "args") else None


@rule("json.decoder.JSONDecoder")
def _json_decoder(decoder: Any) -> Essence:
    return (type(decoder), decoder_state(decoder))


def decoder_state(decoder: Any) -> dict[str, Any]:
    return {name: value for name, value in vars(decoder).items() if name not in ("scan_once", "memo")}


@rule("enum.Enum")
def _enum_member(member: Any) -> Essence:
    state = {name: value for name, value in vars(member).items() if name != "_inverted_"}
    return (type(member), state)


@rule("dataclasses.Field")
def _dataclass_field(field: Any) -> Essence:
    kept = {name: getattr(field, name) for name in field.__slots__ if name != "type"}
    return (kept, IfMentioned(("type",), lambda: field.type, True))


@rule("typing.TypeVar", "typing.ParamSpec", "typing.TypeVarTuple", "typing.NewType")
def _type_variable(variable: Any) -> Essence:
    return (variable.__name__, getattr(variable, "__supertype__", None))


@rule("typing.ForwardRef")
def _forward_reference(reference: Any) -> Essence:
    return (reference.__forward_arg__,)
