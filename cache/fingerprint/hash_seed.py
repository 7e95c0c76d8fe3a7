"""Finds code whose results follow Python's hash seed, which each process draws for itself."""

from collections.abc import Iterator
from types import FunctionType

from oncemap.cache.fingerprint.bindings import captured_values
from oncemap.cache.fingerprint.bytecode import is_captured, scopes
from oncemap.cache.fingerprint.result import Fingerprint

_NUMBERING = ("enumerate", "zip", "list", "tuple")


def uses_of_hash_seed(found: Fingerprint) -> list[str]:
    if found.library_names.isdisjoint(f"builtins.{name}" for name in ("hash", *_NUMBERING)):
        return []
    return [use for function in found.functions if function.__name__ != "__hash__" for use in _uses_in(function)]


def _uses_in(function: FunctionType) -> Iterator[str]:
    known = captured_values(function)
    for scope in scopes(function.__code__):
        for at, op in enumerate(scope.ops):
            if op.name != "LOAD_GLOBAL" or op.arg in known:
                continue
            if op.arg == "hash":
                yield "hash"
            elif op.arg in _NUMBERING and is_captured(argument := scope.ops[at + 1], scope):
                members = known.get(argument.arg)
                is_numbered = op.arg in _NUMBERING[:2] or ("LOAD_ATTR", "index") in [o[:2] for o in scope.ops[at:][3:4]]
                if is_numbered and isinstance(members, set | frozenset) and isinstance(next(iter(members), 0), str):
                    yield f"{op.arg}({argument.arg})"
