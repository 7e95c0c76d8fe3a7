"""Walks a value and all that it reaches, and digests what it finds."""

import copyreg
import marshal
import sys
from collections import deque
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from importlib import import_module
from pathlib import PurePath
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from oncemap.cache.digest import Hasher, key_of
from oncemap.cache.fingerprint import rules
from oncemap.cache.fingerprint.bindings import (
    Binding,
    LibraryName,
    Unbound,
    annotated_names,
    bindings,
    cells,
    content_of,
    imported_by_name,
    is_sys,
    is_user_module,
    module_content,
    plain_member,
)
from oncemap.cache.fingerprint.classes import class_content
from oncemap.cache.fingerprint.code import summarise
from oncemap.cache.fingerprint.origins import is_library_name, is_namespace, library_version
from oncemap.cache.fingerprint.result import Fingerprint, FingerprintError, Part

_PLAIN = frozenset({type(None), bool, int, float, complex, str, bytes, type(...)})
_IMMUTABLE_TYPE = 1 << 8  # in `type.__flags__`; only compiled classes have it
_CONTAINERS = (list, dict, set, deque)
_MAX_MUTABLES = 256
_MAX_NOTED_STRINGS = 256  # of one container; larger ones are data, not names
_INTROSPECTION = (
    "inspect.",
    "builtins.locals",
    "builtins.vars",
    "builtins.eval",
    "typing.get_type_hints",
    # These act on the annotations or docstrings of what they are given.
    "pydantic",
    "msgspec",
    "cattr",
    "dacite",
    "marshmallow_dataclass",
    "typeguard",
    "beartype",
    "langchain",
    "transformers.utils.get_json_schema",
    "transformers.utils.chat_template_utils",
)
_DYNAMIC_IMPORTS = ("importlib.import_module", "builtins.__import__", "sys.modules")


def examine(value: object, name: str | None = None, in_full: bool = False) -> Fingerprint:
    """With `in_full` it walks all that pickle would, past hooks and unused attributes."""
    walker = Walker(in_full)
    label = name or getattr(value, "__name__", None) or type(value).__name__
    try:
        walker.walk(value, str(label))
    except RecursionError:
        raise FingerprintError(
            f"Cannot hash {' → '.join(walker.trail[:6])} → …: it is nested deeper than Python's recursion limit."
        ) from None
    return walker.found


class Walker:
    """Each function, class and captured value is a part with a digest of its own.

    Which part refers to which is kept apart, in `_links`, so that one edit changes one part.
    """

    def __init__(self, in_full: bool = False) -> None:
        self._in_full = in_full
        self._library_depth = 0  # of library objects around the value in hand
        self._wrapper_depth = 0  # of those that are ours, and hold the user's values
        self.found = Fingerprint()
        self.trail: list[str] = []
        self._hasher = Hasher()
        self._digests: list[str] = []
        self._links: list[int] = []
        self._seen: dict[int, tuple[int, Any]] = {}  # Holding the object keeps its id from being reused.
        self._pending: deque[tuple[Any, list[str]]] = deque()
        self._optional: list[tuple[rules.IfMentioned, list[str]]] = []
        self._spreads_keywords = False
        self._wrapped: list[Any] = []

    def walk(self, value: object, label: str) -> None:
        self.trail = [label]
        self._note_paths([value])
        with self._part(None if isinstance(value, FunctionType) else label):
            self.visit(value)
        while self._pending or self._take_optional() or self._take_dynamic_imports() or self._take_wrapped():
            while self._pending:
                definition, self.trail = self._pending.popleft()
                self._define(definition)
        for version in set(self.found.libraries.values()):
            name, _, number = version.partition(" ")
            self.found.parts[f"library {name}"] = Part(key_of(version), number[:24])
        self.found.digest = key_of(self._digests, self._links)

    def visit(self, value: Any, label: str | None = None) -> None:
        kind = type(value)
        if kind in _PLAIN:
            if kind is str and not self._library_depth:
                self.found.words.add(value)
            self._emit(value)
            return
        if label is not None:
            self.trail.append(label)
        if kind is tuple:
            self._note_paths(value)
            self._visit_items("tuple", value)
        elif kind is rules.IfMentioned:
            self._optional.append((value, [*self.trail]))
        elif kind is rules.Named:
            self._library(value.module, value.name)
        elif isinstance(value, ModuleType) and not is_user_module(value):
            self._library(value.__name__, "")
        elif isinstance(value, type | FunctionType) and _is_known_by_name(value):
            self._library(value.__module__, value.__qualname__)
        elif id(value) in self._seen:
            self._link(value)
        elif isinstance(value, type | FunctionType | ModuleType):
            self._link(value)
            self._pending.append((value, [*self.trail]))
        else:
            self._seen[id(value)] = (len(self._seen), value)
            self._visit_content(value)
        if label is not None:
            self.trail.pop()

    def _note_paths(self, values: Collection[Any]) -> None:
        """Arguments, defaults, attributes and settings may name a file. Lists are more likely data."""
        if len(values) <= _MAX_NOTED_STRINGS and self._library_depth == self._wrapper_depth:
            self.found.paths.update(str(value) for value in values if isinstance(value, str | PurePath))

    def _emit(self, plain: Any) -> None:
        # marshal keeps 1, 1.0 and True apart. Version 2 does not follow object identity.
        self._hasher.write(marshal.dumps(plain, 2))

    def _link(self, value: Any) -> None:
        self._links.append(self._seen.setdefault(id(value), (len(self._seen), value))[0])
        self._emit(["link"])

    def _library(self, module: str, name: str) -> None:
        dotted = f"{module}.{name}".rstrip(".")
        module = dotted if is_namespace(module) else module
        version = library_version(module)
        self.found.library_names.add(dotted)
        self._emit(["library", dotted])
        # Cython's own classes name a module that is not installed.
        if version is not None:
            self.found.libraries[module] = version
            self._digests.append(version)

    def _visit_content(self, value: Any) -> None:
        kind = type(value)
        is_library_object = not isinstance(value, _CONTAINERS) and bool(library_version(kind.__module__))
        is_foreign = is_library_object and kind is not partial and kind is not MethodType
        if not (is_library_object or self._library_depth) and len(self.found.mutables) < _MAX_MUTABLES:
            self.found.mutables.append((self.trail[-1].removeprefix("global "), value))
        if kind is list:
            self._visit_items("list", value)
        elif kind is dict:
            self._visit_dict(value)
        elif kind is set or kind is frozenset:
            self._visit_items(kind.__name__, self._in_stable_order(value))
        elif kind is CodeType:
            self._emit(["code", summarise(value).digest, value.co_names])
        else:
            self.found.instances.append((self.trail[-1], value))
            try:
                essence = rules.essence(value, with_hooks=not self._in_full) or self._reduce(value)
            except (FingerprintError, RecursionError):
                raise
            except Exception as error:
                raise FingerprintError.at(self.trail, value, "send" if self._in_full else "hash", error) from None
            self._emit(["object", len(essence)])
            is_wrapper = is_foreign and kind.__module__.startswith("oncemap.")
            self._library_depth += is_foreign
            self._wrapper_depth += is_wrapper
            for item in essence:
                self._visit_state(item)
            self._library_depth -= is_foreign
            self._wrapper_depth -= is_wrapper

    def _visit_state(self, item: Any) -> None:
        # Rules and __reduce__ make their containers anew or hand out the object's own: identity says nothing.
        if type(item) is dict:
            self._visit_dict(item, attributes=True)
        else:
            self.visit(item)

    def _reduce(self, value: Any) -> tuple[Any, ...]:
        """What pickle would rebuild the object from, and so all that a worker gets of it."""
        # Asking for its `__dict__` could give it one, and so another pickle.
        with suppress(AttributeError, TypeError):
            if isinstance(inner := object.__getattribute__(value, "__wrapped__"), FunctionType):
                self._wrapped.append(inner)
        reducer = copyreg.dispatch_table.get(type(value))
        reduced: Any = reducer(value) if reducer else value.__reduce_ex__(4)
        if isinstance(reduced, str):
            module = getattr(value, "__module__", None) or type(value).__module__
            # The user's own singletons are followed like any other object.
            return (rules.Named(module, reduced),) if library_version(module) else (type(value), vars(value))
        build, arguments, state, items, pairs = (reduced + (None,) * 3)[:5]
        if type(value) is partial:
            # A look at its `__dict__` gives it an empty one.
            state = (*state[:3], state[3] or None)
        if isinstance(value, set | frozenset):
            arguments = (set(value),)
        return (type(value), build, arguments, state, items and list(items), pairs and list(pairs))

    def _visit_items(self, tag: str, items: Collection[Any]) -> None:
        if self._emit_if_plain(tag, items):
            return
        self._emit([tag, len(items)])
        for index, item in enumerate(items):
            self.visit(item, None if tag == "tuple" else f"[{index}]")

    def _visit_dict(self, mapping: dict[Any, Any], attributes: bool = False) -> None:
        # The names of attributes are not strings that the code could use.
        self._library_depth += attributes
        self._visit_items("keys", list(mapping))
        self._library_depth -= attributes
        self._note_paths(mapping.values())
        if self._emit_if_plain("values", list(mapping.values())):
            return
        for key, item in list(mapping.items()):
            # Keys can be data, and so secret; names of attributes are not.
            is_name = isinstance(key, str) and key.isidentifier() and len(key) < 32
            self.visit(item, str(key) if attributes else f"[{key!r}]" if is_name else "[…]")

    def _emit_if_plain(self, tag: str, items: Collection[Any]) -> bool:
        if not _PLAIN.issuperset(map(type, items)):
            return False
        if len(items) <= _MAX_NOTED_STRINGS and not self._library_depth:
            self.found.words.update(item for item in items if type(item) is str)
        self._emit([tag, items])
        return True

    def _in_stable_order(self, items: Collection[Any]) -> list[Any]:
        kinds = set(map(type, items))
        if kinds in ({str}, {int}, {bytes}):
            return sorted(items)
        if kinds <= _PLAIN:
            return sorted(items, key=lambda item: marshal.dumps(item, 2))
        return sorted(items, key=self._digest_alone)

    def _digest_alone(self, item: Any) -> str:
        walker = Walker()
        # What is already being walked is only linked to, so a cycle through the set ends.
        walker._seen = _Overlay(self._seen)
        walker.walk(item, " → ".join(self.trail))
        return walker.found.digest

    @contextmanager
    def _part(self, name: str | None, value: object = ...) -> Iterator[None]:
        outer, self._hasher = self._hasher, Hasher()
        yield
        digest, self._hasher = self._hasher.hex(), outer
        self._digests.append(digest)
        if name is not None:
            self._name_part(name, digest, value)

    def _name_part(self, name: str, digest: str, value: object) -> None:
        part = Part.of(name, digest, value)
        earlier = self.found.parts.setdefault(name, part)
        if earlier != part:
            self.found.parts[name] = Part(key_of(earlier.digest, digest))

    def _define(self, definition: Any) -> None:
        if isinstance(definition, ModuleType):
            with self._part(f"module {definition.__name__}"):
                self._visit_dict(module_content(vars(definition)), attributes=True)
        elif isinstance(definition, type):
            with self._part(_public_name(definition.__module__, definition.__qualname__)):
                for item in class_content(definition):
                    self._visit_state(item)
        elif (essence := rules.essence(definition)) is not None:
            with self._part(None):
                self.visit(essence)
        else:
            self._define_function(definition)

    def _define_function(self, function: FunctionType) -> None:
        code, module = function.__code__, function.__globals__.get("__name__")
        is_library_code = bool(library_version(module))
        self._library_depth += is_library_code
        with self._part(None if is_library_code else _public_name(module, code.co_qualname)):
            if is_library_code:
                # Such as a decorator's wrapper: the version covers its code, but not what it holds.
                self._library(str(module), code.co_qualname)
                self._emit(code.co_firstlineno)
                self._visit_dict({name: content_of(cell) for name, cell in cells(function).items()}, True)
            else:
                self._visit_code(function)
            self.visit(function.__defaults__, "defaults")
            self._visit_dict(function.__kwdefaults__ or {}, attributes=True)
            self._visit_dict(vars(function), attributes=True)
        self._library_depth -= is_library_code
        for name in ("__name__", "__qualname__", "__module__", "__doc__", "__annotations__"):
            self.visit(rules.IfMentioned((name,), lambda name=name: getattr(function, name), True))
        self.visit(rules.IfMentioned((), partial(annotated_names, function), True))

    def _visit_code(self, function: FunctionType) -> None:
        summary = summarise(function.__code__)
        found = self.found
        found.functions.append(function)
        found.words |= summary.strings | summary.attributes
        found.paths |= summary.strings
        self._spreads_keywords |= summary.spreads_keywords
        self._library("builtins", "")
        self._emit(summary.digest)
        for name in imported_by_name(function):
            # Other strings are never imported: one could name a script.
            with suppress(ImportError, TypeError, ValueError):
                if not library_version(name):
                    import_module(name)
        for keyword, constant in summary.keywords.items():
            if type(constant) in _PLAIN:
                self._name_part(keyword, key_of(repr(constant)), constant)
        # A parameter's name matters only to a call that passes it by keyword.
        for parameter in summary.parameters:
            self.visit(rules.IfMentioned((parameter,), lambda name=parameter: name, True, True))
        for binding in bindings(function):
            if binding.is_used:
                self._visit_binding(binding, function.__globals__.get("__name__"))

    def _visit_binding(self, binding: Binding, home: str | None) -> None:
        value, path, label = binding.value, binding.path, binding.label
        if isinstance(value, LibraryName) or (isinstance(value, ModuleType) and not is_user_module(value)):
            module = value.module if isinstance(value, LibraryName) else value.__name__
            self._library(module, "".join(map(str, path)).lstrip("."))
            if is_sys(value) and (not path or path[0].key == "argv"):
                with self._part("sys.argv"):
                    self._visit_items("list", sys.argv)
            return
        name = _public_name(home, label.removeprefix("global ")) if label.startswith("global ") else label
        depth = len(self.trail)
        self.trail.append(label)
        while path and not self._in_full and (inner := plain_member(value, path[0])) is not Unbound:
            # `config.max_length` does not depend on the rest of `config`.
            name += str(path[0])
            self.trail.append(str(path[0]).lstrip("."))
            value, path = inner, path[1:]
        self._note_paths([value])
        self._emit([tuple(access) for access in path])
        is_definition = isinstance(value, type | FunctionType) or id(value) in self._seen
        with self._part(None if is_definition else name, value):
            self.visit(value)
        del self.trail[depth:]

    def _take_optional(self) -> bool:
        """Adds what counts only because some code mentions it. That may bring in more code."""
        found = self.found
        # A chat template's `tools=` reads the docstrings and annotations of functions.
        found.introspects = "tools" in found.words or any(
            name.startswith(_INTROSPECTION) for name in found.library_names
        )
        optional, self._optional = self._optional, []
        taken = False
        for position, (item, trail) in enumerate(optional):
            if (
                not self.found.words.isdisjoint(item.words)
                or (item.if_introspected and found.introspects)
                or (item.if_keywords_spread and self._spreads_keywords)
            ):
                self.trail, taken = trail, True
                value = item.get()
                if item.is_indirect:
                    self.found.indirect.append(value)
                with self._part(None):
                    self._emit(position)
                    self.visit(value)
            else:
                self._optional.append((item, trail))
        return taken

    def _take_wrapped(self) -> bool:
        """A library's decorator may pickle as a name, which says nothing of the user's function within it."""
        while self._wrapped:
            if id(function := self._wrapped.pop()) not in self._seen and not library_version(function.__module__):
                with self._part(None):
                    self.visit(function)
        return bool(self._pending)

    def _take_dynamic_imports(self) -> bool:
        """Follows the user's modules that `importlib.import_module` may be asked for by a string in sight."""
        if self.found.library_names.isdisjoint(_DYNAMIC_IMPORTS):
            return False
        for word in sorted(self.found.words):
            if not all(map(str.isidentifier, word.split("."))) or word == "__main__":
                continue
            if version := library_version(word):
                self.found.libraries[word] = version
                self._digests.append(version)
            elif (module := sys.modules.get(word)) is not None and id(module) not in self._seen:
                self.found.indirect.append(module)
                with self._part(None):
                    self.visit(module, f"import {word}")
        return bool(self._pending)


class _Overlay(dict[int, tuple[int, Any]]):
    """A walker's own objects, over those of the walker that it works for."""

    def __init__(self, base: dict[int, tuple[int, Any]]) -> None:
        super().__init__()
        self._base = base

    def __contains__(self, key: object) -> bool:
        return super().__contains__(key) or key in self._base

    def __missing__(self, key: int) -> tuple[int, Any]:
        return self._base[key]

    def setdefault(self, key: int, default: tuple[int, Any], /) -> tuple[int, Any]:
        if key in self._base:
            return (-1 - abs(self._base[key][0]), None)
        return super().setdefault(key, default)


def _is_known_by_name(value: type | FunctionType) -> bool:
    is_compiled_class = isinstance(value, type) and bool(value.__flags__ & _IMMUTABLE_TYPE)
    return is_compiled_class or is_library_name(value)


def _public_name(module: str | None, name: str) -> str:
    name = name.rpartition("<locals>.")[2]
    return name if module in (None, "__main__") else f"{module}.{name}"
