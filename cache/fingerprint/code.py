"""A function's code without what cannot change its results, and the outside names that it uses."""

import marshal
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from inspect import CO_VARARGS, CO_VARKEYWORDS
from types import CodeType
from typing import Any, Literal, NamedTuple

from oncemap.cache.digest import digest_bytes
from oncemap.cache.fingerprint.bytecode import VARIABLE_LOADS, Access, Op, Scope, accesses, is_captured, listing, scopes

# *args, **kwargs, generator, coroutine, iterable coroutine, async generator
_MEANINGFUL_FLAGS = 0x04 | 0x08 | 0x20 | 0x80 | 0x100 | 0x200
_FRAME_READERS = ("locals", "vars", "eval", "exec")
_FRAME_ATTRIBUTE = "f_locals"
_QUOTED_NAME = re.compile(r"(?<![\w@])@([^\W\d]\w*)")


class Import(NamedTuple):
    module: str
    level: int
    names: tuple[str, ...]  # Empty for `import module`.


class Reference(NamedTuple):
    """Something from outside the function, and what is looked up on it."""

    kind: Literal["global", "cell", "import"]
    source: Any  # A name, or an Import.
    path: tuple[Access, ...]
    is_used: bool = True  # False if it only has to exist: in an annotation, or as an import's target.


@dataclass
class CodeSummary:
    digest: str = ""
    references: list[Reference] = field(default_factory=list)
    parameters: list[str] = field(default_factory=list)
    strings: set[str] = field(default_factory=set)  # constants
    attributes: set[str] = field(default_factory=set)
    keywords: dict[str, Any] = field(default_factory=dict)  # constant keyword arguments in calls
    imported: list[Op] = field(default_factory=list)  # what loads the argument of each `import_module`
    spreads_keywords: bool = False  # `f(**mapping)`, other than passing on its own **kwargs


def summarise(code: CodeType) -> CodeSummary:
    return _summarise(code, id(code))


@lru_cache(maxsize=4096)
def _summarise(code: CodeType, identity: int) -> CodeSummary:
    return _Summariser(code).summary


def parameter_names(code: CodeType) -> tuple[str, ...]:
    starred = bool(code.co_flags & CO_VARARGS) + bool(code.co_flags & CO_VARKEYWORDS)
    return code.co_varnames[: code.co_argcount + code.co_kwonlyargcount + starred]


class _Summariser:
    """Numbers variables and references by first use, so that their names drop out."""

    def __init__(self, code: CodeType) -> None:
        self.summary = CodeSummary()
        self._variables: dict[tuple[int, str], int] = {}
        self._references: dict[Reference, int] = {}
        self._scopes = scopes(code)
        self._imported: dict[tuple[int, str], list[Reference]] = {}
        for scope in self._scopes:
            self._find_imports(scope)
        form = [self._canonical(scope) for scope in self._scopes]
        if "__class__" in code.co_freevars:
            # `super()` reads this cell without loading it.
            self._refer(Reference("cell", "__class__", ()))
        form += self._names_in_sight()
        # Version 2 has no back-references, which would follow object identity.
        self.summary.digest = digest_bytes(marshal.dumps(form, 2))
        self.summary.references = list(self._references)

    def _names_in_sight(self) -> list[Any]:
        """The names of variables, if the code can reach them by name: `locals()`, or "@limit" in a pandas query."""
        quoted = sorted({name for text in self.summary.strings for name in _QUOTED_NAME.findall(text)})
        for name in quoted:
            self._refer(Reference("global", name, ()))
        variables = [name for _, name in self._variables]
        reads_frame = any(ref.kind == "global" and ref.source in _FRAME_READERS for ref in self._references)
        reads_frame |= _FRAME_ATTRIBUTE in self.summary.attributes
        return [variables] if reads_frame or not set(quoted).isdisjoint(variables) else []

    def _canonical(self, scope: Scope) -> list[Any]:
        code, ops = scope.code, scope.ops
        self.summary.parameters += parameter_names(code)
        form: list[Any] = [code.co_argcount, code.co_posonlyargcount, code.co_kwonlyargcount]
        form += [code.co_flags & _MEANINGFUL_FLAGS, [self._variable(scope, n) for n in parameter_names(code)]]
        body: list[tuple[Op, Any]] = []
        position_of = []
        skip_until = 0
        for index, op in enumerate(ops):
            position_of.append(len(body))
            self._take_notes(scope, index)
            if index < skip_until:
                continue
            if op.name in ("LOAD_GLOBAL", "LOAD_DEREF") and is_captured(op, scope):
                path, skip_until = _path_from(ops, index + 1)
                kind: Any = "cell" if op.is_variable else "global"
                number = self._refer(Reference(kind, op.arg, path, not op.is_annotation))
                if not op.is_annotation:
                    body.append((Op("LOAD_REFERENCE", None), number))
            elif not op.is_annotation:
                body.append((op, self._argument(scope, index)))
        position_of.append(len(body))
        form += [(op.name, position_of[op.arg] if op.is_jump else argument) for op, argument in body]
        form += [([position_of[at] for at in entry[:3]], entry[3:]) for entry in listing(code).handlers]
        return form

    def _argument(self, scope: Scope, index: int) -> Any:
        op = scope.ops[index]
        if is_captured(op, scope):
            # A store, or a load in a class body. The name ties it to the other uses of the variable.
            self._refer(Reference("cell" if op.is_variable else "global", op.arg, ()))
            return op.arg
        if op.is_variable:
            if op.name in VARIABLE_LOADS:
                path, _ = _path_from(scope.ops, index + 1)
                for target in self._imported.get((scope.owners[op.arg], op.arg), ()):
                    self._refer(target._replace(path=target.path + path, is_used=True))
            return self._variable(scope, op.arg)
        return _constant(op.arg)

    def _variable(self, scope: Scope, name: str) -> int:
        return self._variables.setdefault((scope.owners[name], name), len(self._variables))

    def _refer(self, reference: Reference) -> int:
        self._references.setdefault(reference, sum(known.is_used for known in self._references))
        return self._references[reference]

    def _find_imports(self, scope: Scope) -> None:
        ops = scope.ops
        for index, op in enumerate(ops):
            if op.name != "IMPORT_NAME":
                continue
            source = Import(op.arg, ops[index - 2].arg, ops[index - 1].arg or ())
            path: tuple[Access, ...] = ()
            stores_left = len(source.names) or 1
            for later in ops[index + 1 :]:
                if later.name == "IMPORT_FROM":
                    path += (Access(False, later.arg),)
                elif later.name.startswith("STORE_"):
                    # Only a local variable's uses are all in sight.
                    is_local = later.is_variable and not is_captured(later, scope)
                    target = Reference("import", source, path, is_used=not is_local)
                    self._refer(target)
                    if is_local:
                        self._imported.setdefault((scope.owners[later.arg], later.arg), []).append(target)
                    path, stores_left = (), stores_left - 1
                    if not stores_left:
                        break

    def _take_notes(self, scope: Scope, index: int) -> None:
        ops, summary = scope.ops, self.summary
        op = ops[index]
        if op.is_annotation:
            return
        if op.name in ("LOAD_CONST", "KW_NAMES"):
            summary.strings.update(_strings_in(op.arg))
        elif op.name in ("LOAD_ATTR", "LOAD_SUPER_ATTR", "IMPORT_FROM"):
            summary.attributes.add(op.arg)
        elif op.name == "DICT_MERGE":
            own_keywords = scope.code.co_flags & CO_VARKEYWORDS and parameter_names(scope.code)[-1]
            summary.spreads_keywords |= not (ops[index - 1].is_variable and ops[index - 1].arg == own_keywords)
        if op.name.startswith("LOAD_") and op.arg in ("import_module", "__import__"):
            summary.imported.append(ops[index + 1])
        if op.name == "KW_NAMES" or (op.name == "LOAD_CONST" and ops[index + 1].name == "CALL_KW"):
            summary.keywords |= _constant_keywords(ops, index)


def _path_from(ops: Sequence[Op], start: int) -> tuple[tuple[Access, ...], int]:
    path, stop = [], start
    for access, after in accesses(ops, start):
        # Where two branches meet, the lookup applies to the other branch's value too.
        if any(op.is_target for op in ops[stop:after]):
            break
        path.append(access)
        stop = after
    return tuple(path), stop


def _constant(value: Any) -> Any:
    if isinstance(value, CodeType):
        return ["code"]  # Its scope follows, in this order.
    if isinstance(value, frozenset):
        return ["set", sorted(marshal.dumps(_constant(item), 2) for item in value)]
    return tuple(map(_constant, value)) if isinstance(value, tuple) else value


def _strings_in(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, tuple | frozenset):
        for item in value:
            yield from _strings_in(item)


def _constant_keywords(ops: Sequence[Op], names_at: int) -> dict[str, Any]:
    found = {}
    end = names_at
    for name in reversed(ops[names_at].arg):
        start, depth = end - 1, ops[end - 1].effect
        while depth < 1 and start > 0:
            start -= 1
            depth += ops[start].effect
        if any(op.is_target for op in ops[start + 1 : end + 1]):
            break
        if end - start == 1 and ops[start].name == "LOAD_CONST":
            found[name] = ops[start].arg
        end = start
    return found
