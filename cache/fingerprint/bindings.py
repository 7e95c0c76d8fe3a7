"""What a function's outside names stand for right now. The fingerprint and the snapshot both follow this."""

import builtins
import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from importlib import import_module
from importlib.util import find_spec, resolve_name
from types import CellType, FunctionType, ModuleType
from typing import Any

from oncemap.cache.fingerprint.bytecode import Access
from oncemap.cache.fingerprint.code import Import, Reference, summarise
from oncemap.cache.fingerprint.origins import library_version
from oncemap.cache.fingerprint.rules import has_rule, type_names

_PRINT = print
_NAMESPACE_READERS = ("globals", "eval", "exec")
_RECORD_TYPES = ("argparse.Namespace", "types.SimpleNamespace")
_NOT_CONTENT = re.compile(r"__(?!all__|version__|getattr__)\w+__")
_NOTEBOOK_HISTORY = re.compile(r"_+|_i+|_i?\d+|_[iod]h|In|Out|exit|quit|open|get_ipython")


@dataclass(frozen=True)
class LibraryName:
    """Something in a library, named without importing it."""

    module: str


class Unbound:
    """Stands for a name that has no value."""


@dataclass
class Binding:
    label: str
    value: Any
    path: tuple[Access, ...] = ()  # What is still to be looked up on the value.
    is_used: bool = True
    # Each namespace or cell on the way, with the name and the value found there.
    hops: list[tuple[dict[str, Any] | CellType, str, Any]] = field(default_factory=list)
    imports: list[ModuleType] = field(default_factory=list)


def is_user_module(value: object) -> bool:
    return isinstance(value, ModuleType) and not library_version(vars(value).get("__name__"))


def module_content(namespace: dict[str, Any]) -> dict[str, Any]:
    """All that a module defines, for when the code may reach any of it."""
    is_notebook = "get_ipython" in namespace
    return {
        name: namespace[name]
        for name in sorted(namespace)
        if not _NOT_CONTENT.fullmatch(name) and not (is_notebook and _NOTEBOOK_HISTORY.fullmatch(name))
    }


def bindings(function: FunctionType) -> Iterator[Binding]:
    """One for each reference of the function's code, in order; then its whole module, if it can reach that."""
    references = summarise(function.__code__).references
    namespace = function.__globals__
    reaches_all = any(ref.source in _NAMESPACE_READERS and ref.source not in namespace for ref in references)
    for reference in references:
        binding = _bind(function, reference)
        _look_through_modules(binding)
        is_registry = binding.value is sys.modules or (
            is_sys(binding.value) and Access(False, "modules") in binding.path
        )
        reaches_all |= is_registry and any(ref.source == "__name__" for ref in references)
        yield (
            Binding(binding.label, LibraryName("sys"), (Access(False, "modules"),), hops=binding.hops)
            if is_registry
            else binding
        )
    if reaches_all:
        for name, value in module_content(namespace).items():
            yield Binding(name, value, (Access(True, name),), hops=[(namespace, name, value)])


def is_sys(value: object) -> bool:
    return value is sys or (isinstance(value, LibraryName) and value.module == "sys")


def annotated_names(owner: Any) -> dict[str, Any]:
    """The globals that the annotations of a class or a function name in strings."""
    module = sys.modules.get(owner.__module__)
    namespace = getattr(owner, "__globals__", None) or getattr(module, "__dict__", {})
    hints = owner.__annotations__ if isinstance(owner, FunctionType) else vars(owner).get("__annotations__", {})
    texts = [hint if isinstance(hint, str) else " ".join(re.findall("'(.*?)'", repr(hint))) for hint in hints.values()]
    return {name: namespace[name] for name in re.findall(r"\w+", " ".join(texts)) if name in namespace}


def imported_by_name(function: FunctionType) -> list[str]:
    """The constants and globals that are passed straight to `importlib.import_module`."""
    loads = summarise(function.__code__).imported
    values = [
        function.__globals__.get(op.arg) if op.name == "LOAD_GLOBAL" else op.arg
        for op in loads
        if op.name in ("LOAD_CONST", "LOAD_GLOBAL")
    ]
    return [value for value in values if isinstance(value, str)]


def cells(function: FunctionType) -> dict[str, CellType]:
    return dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))


def captured_values(function: FunctionType) -> dict[str, Any]:
    return function.__globals__ | {name: content_of(cell) for name, cell in cells(function).items()}


def content_of(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return Unbound


def class_attribute(kind: type, name: str) -> Any:
    """As it is stored, so that no descriptor runs."""
    return next((vars(base)[name] for base in kind.__mro__ if name in vars(base)), Unbound)


def plain_member(value: Any, access: Access) -> Any:
    """The member that `access` finds if no code runs to find it, or else Unbound."""
    kind: Any = type(value)
    if access.is_item:
        return value.get(access.key, Unbound) if kind is dict else Unbound
    on_class = class_attribute(kind, access.key)
    is_record = type_names(kind)[0] in _RECORD_TYPES or (
        not library_version(kind.__module__)
        and kind.__getattribute__ is object.__getattribute__
        and not hasattr(kind, "__setstate__")
        and not hasattr(on_class, "__set__")
        and not has_rule(kind)
    )
    return getattr(value, "__dict__", {}).get(access.key, Unbound) if is_record else Unbound


def _bind(function: FunctionType, reference: Reference) -> Binding:
    name = reference.source
    if reference.kind == "import":
        return _import(function, name, reference)
    home: dict[str, Any] | CellType
    if reference.kind == "cell":
        home = cells(function)[name]
        value, label = content_of(home), name
    else:
        home = function.__globals__
        value, label = home.get(name, Unbound), f"global {name}"
    binding = Binding(label, value, reference.path, reference.is_used)
    if value is not Unbound:
        binding.hops.append((home, name, value))
    elif reference.kind == "global":
        binding.value = getattr(builtins, name, Unbound)
        # Ray replaces `print` once a worker has logged something, which must not change a key.
        if name == "print" and library_version(getattr(binding.value, "__module__", None)):
            binding.value = _PRINT
    return binding


def _import(function: FunctionType, source: Import, reference: Reference) -> Binding:
    binding = Binding(f"import {source.module}", Unbound, reference.path, reference.is_used)
    try:
        name = resolve_name("." * source.level + source.module, function.__globals__.get("__package__"))
        top = name.partition(".")[0]
        if library_version(top):
            binding.value = LibraryName(name if source.names else top)
        elif top in sys.modules or find_spec(top):
            # The user's module has to be read to be hashed, so it is imported now and not at the first row.
            __import__(name, fromlist=source.names)
            parts = name.split(".")
            binding.imports = [import_module(".".join(parts[: end + 1])) for end in range(len(parts))]
            binding.value = binding.imports[-1 if source.names else 0]
    except ImportError:
        pass  # The function meets the same error when it runs, and may handle it.
    return binding


def _look_through_modules(binding: Binding) -> None:
    """Narrows `utils.clean` to that one function, so that its neighbours do not count."""
    while is_user_module(binding.value) and binding.path and not binding.path[0].is_item:
        module, name = binding.value, binding.path[0].key
        if name == "__dict__":
            return
        binding.value = getattr(module, name, Unbound)
        binding.label = f"{module.__name__}.{name}"
        binding.path = binding.path[1:]
        binding.hops.append((vars(module), name, binding.value))
