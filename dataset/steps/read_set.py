"""Which columns a function reads, from its bytecode. Wherever the row gets out of sight, it reads them all."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from types import FunctionType, MethodType
from typing import Any

from oncemap.cache.fingerprint.bindings import Unbound, cells, class_attribute, content_of, is_user_module, plain_member
from oncemap.cache.fingerprint.bytecode import VARIABLE_LOADS, Scope, accesses, is_captured, scopes

# These reach a variable without loading it.
_FRAME_READERS = frozenset({"locals", "vars", "eval", "exec", "breakpoint", "_getframe", "currentframe", "f_locals"})
_SIMPLE_LOADS = ("LOAD_CONST", "LOAD_FAST", "LOAD_DEREF", "LOAD_GLOBAL")
_MAX_HELPER_DEPTH = 4


class _OutOfSightError(Exception):
    """The function may use its row in ways that are not followed."""


@dataclass
class RowUse:
    columns: set[str] | None = field(default_factory=set)  # None for all
    changes_row: bool = False
    returns_row: bool = False


def row_use(function: Any, num_arguments: int = 1, unstable: Sequence[str] = ()) -> RowUse:
    """How `function` uses the first of its arguments. `unstable` names variables that other code changes."""
    try:
        return _analyse(function, frozenset(unstable), 0, num_arguments)
    except _OutOfSightError:
        return RowUse(None, changes_row=True, returns_row=True)


def _analyse(function: Any, unstable: frozenset[str], depth: int, num_arguments: int) -> RowUse:
    leading: tuple[Any, ...] = ()
    keywords: dict[str, Any] = {}
    while not isinstance(function, FunctionType):
        if type(function) is partial:
            leading, keywords, function = function.args + leading, function.keywords | keywords, function.func
        elif isinstance(function, MethodType):
            leading, function = (function.__self__, *leading), function.__func__
        elif not isinstance(function, type) and isinstance(
            call := class_attribute(type(function), "__call__"), FunctionType
        ):
            leading, function = (function, *leading), call
        else:
            raise _OutOfSightError
    code = function.__code__
    if code.co_argcount <= len(leading) or depth > _MAX_HELPER_DEPTH:
        raise _OutOfSightError
    positional = code.co_varnames[: code.co_argcount]
    defaults = dict(zip(reversed(positional), reversed(function.__defaults__ or ()), strict=False))
    for name in positional[len(leading) : len(leading) + num_arguments]:
        defaults.pop(name, None)
    named = {name: value for name, value in keywords.items() if name not in positional[: code.co_posonlyargcount]}
    arguments = defaults | (function.__kwdefaults__ or {}) | dict(zip(positional, leading, strict=False)) | named
    return _Analysis(function, positional[len(leading)], arguments, unstable, depth).use


class _Analysis:
    def __init__(
        self, function: FunctionType, row: str, arguments: Mapping[str, Any], unstable: frozenset[str], depth: int
    ) -> None:
        self.use = RowUse()
        self._function, self._depth = function, depth
        all_scopes = scopes(function.__code__)
        ops = [op for scope in all_scopes for op in scope.ops]
        if any(op.name in ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_ATTR") and op.arg in _FRAME_READERS for op in ops):
            raise _OutOfSightError
        if any(op.name == "LOAD_CONST" and isinstance(op.arg, str) and f"@{row}" in op.arg for op in ops):
            raise _OutOfSightError  # pandas looks it up in the frame
        assigned = {op.arg for op in ops if op.name.startswith(("STORE_", "DELETE_")) and isinstance(op.arg, str)}
        self._unstable = unstable | assigned
        self._arguments = {name: value for name, value in arguments.items() if name != row}
        for scope in all_scopes:
            for index, op in enumerate(scope.ops):
                if op.is_variable and op.arg == row and scope.owners[row] == 0:
                    self._follow(scope, index, is_outermost=scope is all_scopes[0])

    def _follow(self, scope: Scope, index: int, is_outermost: bool) -> None:
        ops = scope.ops
        if ops[index].name not in VARIABLE_LOADS:
            raise _OutOfSightError
        following = ops[index + 1]
        if following.name == "RETURN_VALUE" and is_outermost:
            self.use.returns_row = True
        elif following.name == "CONTAINS_OP":
            self._read(self._value_ending_at(scope, index))
        elif following.name == "LOAD_ATTR" and following.arg in ("get", "pop"):
            self._method_call(scope, index + 2)
            self.use.changes_row |= following.arg == "pop"
        elif following[:2] == ("CALL", 1):
            self._helper_call(scope, index, is_outermost)
        else:
            self._subscript(scope, index + 1)

    def _subscript(self, scope: Scope, start: int) -> None:
        key, after = self._value_at(scope, start)
        ops = scope.ops
        is_update = [op[:2] for op in ops[after : after + 2]] == [("COPY", 2)] * 2
        action = ops[after + 2 * is_update].name
        if action not in ("BINARY_SUBSCR", "STORE_SUBSCR", "DELETE_SUBSCR") or type(key) is not str:
            raise _OutOfSightError
        self.use.changes_row |= is_update or action != "BINARY_SUBSCR"
        if action != "STORE_SUBSCR":
            self._read(key)

    def _method_call(self, scope: Scope, start: int) -> None:
        key, after = self._value_at(scope, start)
        ops = scope.ops
        default = ops[after]
        has_default = default.name in _SIMPLE_LOADS or (default.name.startswith("BUILD_") and not default.arg)
        # The row's method is called only if the call takes every value that was pushed after it.
        if ops[after + has_default][:2] != ("CALL", 1 + has_default):
            raise _OutOfSightError
        self._read(key)

    def _helper_call(self, scope: Scope, index: int, is_outermost: bool) -> None:
        helper = _analyse(self._value_ending_at(scope, index), self._unstable, self._depth + 1, 1)
        if helper.returns_row and not (is_outermost and scope.ops[index + 2].name == "RETURN_VALUE"):
            raise _OutOfSightError
        for column in helper.columns or ():
            self._read(column)
        self.use.changes_row |= helper.changes_row
        self.use.returns_row |= helper.returns_row

    def _read(self, key: Any) -> None:
        if type(key) is not str or self.use.columns is None:
            raise _OutOfSightError
        self.use.columns.add(key)

    def _value_ending_at(self, scope: Scope, stop: int) -> Any:
        """The known value that the operations just before `stop` load."""
        start = stop - 1
        while start > 0 and scope.ops[start].name == "LOAD_ATTR":
            start -= 1
        if any(op.is_target for op in scope.ops[start + 1 : stop + 1]):
            raise _OutOfSightError
        return self._value_at(scope, start)[0]

    def _value_at(self, scope: Scope, start: int) -> tuple[Any, int]:
        """The value that the operations from `start` on always load, and the index after them."""
        op, function = scope.ops[start], self._function
        if op.name not in _SIMPLE_LOADS:
            raise _OutOfSightError
        if op.name == "LOAD_CONST":
            return op.arg, start + 1
        value = Unbound
        if op.arg not in self._unstable:
            if not is_captured(op, scope):
                value = self._arguments.get(op.arg, Unbound) if scope.owners[op.arg] == 0 else Unbound
            elif op.is_variable:
                value = content_of(cells(function)[op.arg])
            else:
                value = function.__globals__.get(op.arg, Unbound)
        after = start + 1
        for access, after in accesses(scope.ops, start + 1):  # noqa: B007
            if access.key in self._unstable:
                raise _OutOfSightError
            is_module = is_user_module(value) and not access.is_item
            value = vars(value).get(access.key, Unbound) if is_module else plain_member(value, access)
        if value is Unbound:
            raise _OutOfSightError
        return value, after
