"""A frozen copy of a function and of the user's code that it reaches, to be run in any process.

Ordinary pickles name an importable function, and the process that loads them runs whatever version it has.
Here the user's code always travels by value, into private modules that hold only what was hashed.
"""

import builtins
import functools
import importlib
import importlib.util
import io
import marshal
import os
import pickle
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any

import cloudpickle

from oncemap.cache.fingerprint import FingerprintError, examine, rules
from oncemap.cache.fingerprint.bindings import (
    Unbound,
    annotated_names,
    bindings,
    cells,
    content_of,
    is_user_module,
    module_content,
)
from oncemap.cache.fingerprint.origins import is_library_name, library_version
from oncemap.cache.reducers import Reduction, reduce_special, same
from oncemap.cache.watch import WATCHER_GLOBAL, Watcher

_FUNCTION_ATTRIBUTES = ("__qualname__", "__module__", "__doc__", "__defaults__", "__kwdefaults__")
_SANDBOX = object()  # loads as the Sandbox
_PROCESS = os.urandom(16)
_registry_lock = threading.Lock()


class Sandbox:
    """The private modules of one loaded snapshot. Its functions import from here."""

    def __init__(self) -> None:
        self.watcher = Watcher()
        self.taken_in: tuple[bytes, list[str]] = (b"", [])  # the process, and its arguments
        self.classes: list[type] = []  # the copies, in the order of the originals
        self.keep_alive: object = None  # A class knows its subclasses only by weak reference.
        self._modules: dict[str, ModuleType] = {}
        self._builtins = {**vars(builtins), "__import__": self._import}
        self.importlib = ModuleType("importlib")
        vars(self.importlib).update(import_module=self.import_module, __getattr__=importlib.__getattribute__)

    def new_module(self, name: str, package: str | None, file: str | None, importable: bool) -> ModuleType:
        module = ModuleType(name)
        vars(module).update({"__builtins__": self._builtins, WATCHER_GLOBAL: self.watcher})
        vars(module).update(__package__=package, __file__=file)
        if importable and file and name != "__main__":
            # By this, importlib.resources and pkgutil find a package's data.
            module.__spec__ = importlib.util.spec_from_file_location(name, file)
        if importable:
            self._modules[name] = module
        return module

    @contextmanager
    def installed(self) -> Iterator[None]:
        """On a worker, shows the private modules to libraries that look a class's module up, such as pickle."""
        if self.taken_in[0] == _process_mark():
            yield
            return
        before, arguments = {name: sys.modules.get(name) for name in self._modules}, sys.argv
        sys.modules.update(self._modules)
        sys.argv = self.taken_in[1]
        try:
            yield
        finally:
            sys.argv = arguments
            for name, module in before.items():
                sys.modules.pop(name, None)
                sys.modules.update({name: module} if module else {})

    def import_module(self, name: str, package: str | None = None) -> ModuleType:
        name = importlib.util.resolve_name(name, package)
        return self._own_module(name) or importlib.import_module(name)

    def _import(
        self, name: str, namespace: Any = None, local: Any = None, names: Sequence[str] = (), level: int = 0
    ) -> ModuleType:
        full = importlib.util.resolve_name("." * level + name, (namespace or {}).get("__package__"))
        module = self._own_module(full)
        if module is None:
            return builtins.__import__(name, namespace, local, names, level)
        return module if names else self._modules[full.partition(".")[0]]

    def _own_module(self, name: str) -> ModuleType | None:
        top = name.partition(".")[0]
        if name in self._modules or library_version(top):
            return self._modules.get(name)
        if top in self._modules or importlib.util.find_spec(top):
            raise ImportError(
                f"{name!r} is only found as the function runs (by a computed name, a pickle or a change to sys.path), "
                "so its code is not in the fingerprint. Import it yourself and pass the module in depends_on=[...]."
            )
        return None


def _process_mark() -> bytes:
    return _PROCESS + b"%d" % os.getpid()


def take_snapshot(value: object, label: str, function: object, annotations: bool) -> tuple[bytes, list[type]]:
    """The pickled value, and the user's classes in it, by which to recognise the copies' exceptions."""
    stream = io.BytesIO()
    pickler = _Pickler(stream, annotations)
    try:
        pickler.dump(value)
        pickler.dump((pickler.classes, (_process_mark(), sys.argv)))
    except Exception as error:
        cause = error
    else:
        return stream.getvalue(), pickler.classes
    # Pickle does not say where the object is. The walk mostly fails at the same one, and does.
    examine(function, label, in_full=True)
    raise FingerprintError.at([label, "…"], pickler.latest, "send", cause)


def load_snapshot(payload: Any) -> tuple[Any, Sandbox]:
    sandbox = Sandbox()

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, name: Any) -> Sandbox:
            return sandbox

    unpickler = Unpickler(io.BytesIO(payload))
    try:
        value = unpickler.load()
    except Exception as error:
        raise FingerprintError(
            f"The function's copy cannot be loaded, because something that it captures does not survive pickling: "
            f"{error!r}\n  Create that inside the function, or in a helper under @functools.cache."
        ) from error
    sandbox.classes, sandbox.taken_in = unpickler.load()
    return value, sandbox


class _Later:
    """Pickles as a call that is made when it is loaded."""

    def __init__(self, *reduction: Any) -> None:
        self._reduction = reduction

    def __reduce__(self) -> Reduction:
        return self._reduction


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, stream: io.BytesIO, annotations: bool) -> None:
        super().__init__(stream, protocol=5)
        self.classes: list[type] = []
        self.latest: object = None
        self._keeps_annotations = annotations
        self._homes: dict[int, _Later] = {}

    def persistent_id(self, value: object) -> str | None:
        return "sandbox" if value is _SANDBOX else None

    def reducer_override(self, value: Any) -> Any:
        self.latest = value
        if isinstance(value, FunctionType):
            if value is importlib.import_module:
                return getattr, (_SANDBOX, "import_module")
            return NotImplemented if is_library_name(value) else self._function(value)
        if isinstance(value, type):
            return self._class(value)
        if isinstance(value, CodeType):
            # cloudpickle drops the file name, and with it the source lines of a traceback.
            return marshal.loads, (marshal.dumps(value),)
        if value is importlib:
            return getattr, (_SANDBOX, "importlib")
        if is_user_module(value):
            namespace = vars(value)
            content = [(self._home(namespace), *item) for item in module_content(namespace).items()]
            return same, (self._home(namespace),), ({}, content), None, None, _fill
        return reduce_special(value) or super().reducer_override(value)

    def _home(self, home: dict[str, Any] | CellType) -> _Later:
        """The empty module or cell that stands for one of the user's, shared as the original is."""
        if id(home) not in self._homes:
            if isinstance(home, CellType):
                self._homes[id(home)] = _Later(_new_cell, ())
            else:
                name = str(home.get("__name__"))
                importable = getattr(sys.modules.get(name), "__dict__", None) is home
                details = (name, home.get("__package__"), home.get("__file__"), importable)
                self._homes[id(home)] = _Later(Sandbox.new_module, (_SANDBOX, *details))
        return self._homes[id(home)]

    def _function(self, function: FunctionType) -> Reduction:
        if rules.is_single_dispatch(function):
            registry = dict(function.registry)  # type: ignore[attr-defined]
            return functools.singledispatch, (registry[object],), registry, None, None, _register_all
        module_name = function.__globals__.get("__name__")
        own_cells = cells(function)
        home: Any
        if library_version(module_name):
            home = sys.modules[str(module_name)]
            content = [(self._home(cell), name, content_of(cell)) for name, cell in own_cells.items()]
        else:
            home, content = self._home(function.__globals__), list(self._content(function))
        attributes = {name: getattr(function, name) for name in _FUNCTION_ATTRIBUTES} | vars(function)
        if self._keeps_annotations:
            attributes["__annotations__"] = function.__annotations__
            if not library_version(module_name):
                content += [(home, *item) for item in annotated_names(function).items()]
        closure = tuple(map(self._home, own_cells.values()))
        arguments = (function.__code__, home, function.__name__, closure)
        return _new_function, arguments, (attributes, content), None, None, _fill

    def _content(self, function: FunctionType) -> Iterable[tuple[_Later, str, Any]]:
        for binding in bindings(function):
            for module in binding.imports:
                yield self._home(vars(module)), "__name__", module.__name__
            for position, (home, name, value) in enumerate(binding.hops):
                is_on_the_way = position < len(binding.hops) - 1 or not binding.is_used
                stand_in = self._home(vars(value)) if is_on_the_way and is_user_module(value) else value
                yield self._home(home), name, stand_in
            if binding.imports and not binding.hops and binding.is_used:
                yield self._home(vars(binding.value)), "__self__", binding.value

    def _class(self, cls: type) -> Any:
        module = sys.modules.get(cls.__module__)
        if library_version(cls.__module__) or module is None:
            reduction = super().reducer_override(cls)
        else:
            with _registry_lock:
                is_ours = cls.__module__ not in cloudpickle.list_registry_pickle_by_value()
                cloudpickle.register_pickle_by_value(module)
                try:
                    reduction = super().reducer_override(cls)
                finally:
                    if is_ours:
                        cloudpickle.unregister_pickle_by_value(module)
        if reduction is NotImplemented or len(reduction) < 3:
            return reduction
        self.classes.append(cls)
        # With its tracking id, loading in this process would overwrite the user's own class.
        build, (*arguments, _, extra), (members, slots), *rest = reduction
        # cloudpickle sorts them, but the order shows in `vars(cls)`.
        members = {name: members[name] for name in vars(cls) if name in members} | members
        if "__pydantic_parent_namespace__" in members:
            members["__pydantic_parent_namespace__"] = None
        content = []
        if module is not None and is_user_module(module):
            named = {cls.__name__: cls} if vars(module).get(cls.__name__) is cls else {}
            named |= annotated_names(cls) if self._keeps_annotations else {}
            content = [(self._home(vars(module)), *item) for item in named.items()]
        return build, (*arguments, None, extra), (rest[-1], (members, slots), content), None, None, _fill_class


def _new_cell() -> CellType:
    return CellType()


def _new_function(code: CodeType, home: ModuleType, name: str, closure: tuple[CellType, ...]) -> FunctionType:
    return FunctionType(code, vars(home), name, None, closure)


def _fill(target: Any, state: tuple[dict[str, Any], list[tuple[Any, str, Any]]]) -> None:
    attributes, content = state
    for name, value in attributes.items():
        setattr(target, name, value)
    for home, name, value in content:
        if value is not Unbound:
            setattr(home, "cell_contents" if isinstance(home, CellType) else name, value)


def _fill_class(cls: type, state: tuple[Callable[..., Any], Any, list[Any]]) -> None:
    set_members, members, content = state
    set_members(cls, members)
    _fill(cls, ({}, content))


def _register_all(dispatcher: Any, registry: dict[type, Any]) -> None:
    for kind, implementation in registry.items():
        dispatcher.register(kind, implementation)
