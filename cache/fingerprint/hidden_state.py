"""Finds functions that carry state from one call to the next.

Memos and counters that nobody reads are harmless. A set of rows seen so far, or a running total, makes a
row's result depend on the rows before it.
"""

from collections import Counter, defaultdict, deque
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from itertools import filterfalse, islice, pairwise
from operator import is_
from traceback import walk_stack
from types import CodeType, FunctionType, MethodType
from typing import Any, NamedTuple

from oncemap.cache.fingerprint.bindings import Unbound, cells, class_attribute, content_of, is_user_module
from oncemap.cache.fingerprint.bytecode import Op, Scope, is_captured, scopes
from oncemap.cache.fingerprint.code import summarise
from oncemap.cache.fingerprint.result import Fingerprint
from oncemap.cache.fingerprint.rules import type_names

# Using one of these changes it.
_SELF_ADVANCING = frozenset(
    {
        "random.Random",
        "numpy.random._generator.Generator",
        "numpy.random.mtrand.RandomState",
        "torch._C.Generator",
        "torch.Generator",
    }
)
_CONTAINERS = (list, set, dict, deque)
_ADDING = frozenset({"add", "append", "appendleft", "extend", "insert", "update", "subtract"})
_REMOVING = frozenset({"clear", "discard", "remove", "reverse", "rotate", "sort"})
_TAKING = frozenset({"pop", "popitem", "popleft"})
_MAX_COMPARED_ITEMS = 64
_CONSTRUCTORS = ("__init__", "__new__", "__post_init__", "__setstate__", "__init_subclass__")
_ATTRIBUTE_TESTS = (("LOAD_GLOBAL", "hasattr"), ("LOAD_GLOBAL", "getattr"))
_FIRST_IN_PLACE_OPERATOR = 13
_ADDITIONS = (0, 10, 13, 23)  # +, -, += and -=


class _How(Enum):
    ASSIGN = auto()  # x = …
    PUT = auto()  # x[k] = …
    CHANGE = auto()  # x += …, x.append(…)
    TEST = auto()  # x is None, if x
    CONTAINS = auto()  # k in x
    FETCH = auto()  # x[k], x.get(k)
    READ = auto()


_WRITES = (_How.ASSIGN, _How.PUT, _How.CHANGE)


class _Use(NamedTuple):
    how: _How
    scope: Scope
    at: int


@dataclass
class HiddenState:
    changed: list[str] = field(default_factory=list)  # every place that is written
    carried: list[str] = field(default_factory=list)  # decides later rows
    discarded: list[str] = field(default_factory=list)  # written and never read
    memoising: list[CodeType] = field(default_factory=list)  # code whose work later calls reuse


def find_hidden_state(found: Fingerprint) -> HiddenState:
    state = HiddenState()
    for label, instance in found.instances:
        kind = type(instance)
        if not _SELF_ADVANCING.isdisjoint(type_names(kind)) or _is_iterator(instance):
            state.carried.append(label.removeprefix("global "))
        elif wrapped := _memoised_function(instance):
            state.memoising.append(wrapped.__code__)
    uses: dict[tuple[int, str], list[_Use]] = defaultdict(list)
    receivers = _receivers(found)
    unreached = _starting_the_step(found) & receivers.keys() if receivers else set()
    for function in filterfalse(unreached.__contains__, found.functions):
        for scope in scopes(function.__code__):
            for place, use in _uses_in(function, scope, receivers.get(function, Unbound)):
                uses[place].append(use)
    written = {place: found for place, found in uses.items() if any(use.how in _WRITES for use in found)}
    tests = [use for found in written.values() for use in found if use.how is _How.TEST]
    for (_, name), place_uses in written.items():
        writes = [use for use in place_uses if use.how in _WRITES]
        state.changed.append(name)
        state.memoising += [use.scope.code for use in writes]
        if len(writes) == len(place_uses):
            state.discarded.append(name)
        elif not _is_scratch(place_uses) and not all(_fills_a_memo(write, place_uses, tests) for write in writes):
            state.carried.append(name)
    return state


class Tripwire:
    """Notices at run time the changes that the code does not show, such as to a set that it passes to a helper."""

    def __init__(self, mutables: Sequence[tuple[str, Any]], expected: Collection[str]) -> None:
        self._expected = expected
        self._before = [(name, value, self._outline(value)) for name, value in mutables if name not in expected]

    def changed(self) -> list[str]:
        return [name for name, value, before in self._before if self._differs(value, before)]

    def _differs(self, value: Any, before: tuple[int, Any]) -> bool:
        if type(value) is not defaultdict:
            return not _is_same(before, self._outline(value, before))
        # It grows when it is only read, but then by values that stay empty.
        added = islice(reversed(value.values()), min(max(len(value) - before[0], 0), _MAX_COMPARED_ITEMS))
        return value.default_factory in (list, set, deque, int, Counter) and any(map(bool, added))

    def _outline(self, value: Any, before: tuple[int, Any] | None = None) -> tuple[int, Any]:
        if not isinstance(value, _CONTAINERS):
            # New attributes are what cached_property and the like leave.
            members = getattr(value, "__dict__", {})
            names = [name for name in members if name not in self._expected] if before is None else before[1]
            return 0, {name: members.get(name) for name in names}
        items = value.values() if isinstance(value, dict) else value
        return len(value), dict(enumerate(islice(items, _MAX_COMPARED_ITEMS)))


def _is_same(before: tuple[int, Any], now: tuple[int, Any]) -> bool:
    return before[0] == now[0] and all(map(is_, before[1].values(), now[1].values()))


def _is_iterator(value: object) -> bool:
    # Streams are iterators too, but the only ones that get this far are stdout and stderr.
    return hasattr(type(value), "__next__") and not hasattr(value, "fileno")


def _memoised_function(value: Any) -> FunctionType | None:
    attribute = {"_lru_cache_wrapper": "__wrapped__", "cached_property": "func"}.get(type(value).__name__)
    inner = attribute and getattr(value, attribute, None)
    return inner if isinstance(inner, FunctionType) else None


def _receivers(found: Fingerprint) -> dict[FunctionType, Any]:
    """For each method, an object that was captured and so outlives a call."""
    receivers = {}
    for kind, instance in {type(instance): instance for _, instance in found.instances}.items():
        for base in kind.__mro__:
            for name, member in vars(base).items():
                method = member.fget if isinstance(member, property) else member
                if isinstance(method, FunctionType) and name not in _CONSTRUCTORS:
                    receivers[method] = instance
    return receivers


def _starting_the_step(found: Fingerprint) -> set[FunctionType]:
    """Methods such as a data module's `setup`, which are calling `map` now, and to which no call comes back."""
    running = {frame.f_code for frame, _ in walk_stack(None)}
    others = [summarise(each.__code__) for each in found.functions if each.__code__ not in running]
    named = {name for summary in others for name in summary.attributes | summary.strings}
    handed_over = [each.__func__ for _, each in found.instances if type(each) is MethodType]
    return {
        each
        for each in found.functions
        if each.__code__ in running and each.__name__ not in {"__call__", *named} and each not in handed_over
    }


def _uses_in(function: FunctionType, scope: Scope, receiver: Any) -> Iterator[tuple[tuple[int, str], _Use]]:
    """Each use of a place that outlives the call: a captured variable, or an attribute of a captured object."""
    ops, code = scope.ops, function.__code__
    self_name = code.co_varnames[0] if code.co_argcount and receiver is not Unbound else None
    for index, op in enumerate(ops):
        owner: Any
        if is_captured(op, scope) and op.name != "LOAD_NAME":
            owner = cells(function)[op.arg] if op.is_variable else function.__globals__
            value = content_of(owner) if op.is_variable else owner.get(op.arg, Unbound)
        elif op.is_variable and op.arg == self_name and scope.owners[op.arg] == 0:
            owner = value = receiver
        else:
            continue
        name, at = op.arg, index + 1
        if not op.name.startswith("LOAD"):
            # The store of `x += 1` is counted at its load.
            if not _is_in_place(ops[index - 1]):
                yield (id(owner), name), _Use(_How.ASSIGN, scope, index)
            continue
        while ops[at].name == "LOAD_ATTR" and not isinstance(value, _CONTAINERS):
            owner, name = _holder(value), ops[at].arg
            value, at = getattr(value, "__dict__", {}).get(name, class_attribute(type(value), name)), at + 1
        if ops[at].name == "STORE_ATTR":
            yield (id(_holder(value)), ops[at].arg), _Use(_How.ASSIGN, scope, index)
        elif ops[index - 1][:2] in _ATTRIBUTE_TESTS and ops[at].name == "LOAD_CONST":
            yield (id(_holder(value)), ops[at].arg), _Use(_How.TEST, scope, index)
        elif ops[at][:2] == ("COPY", 1) and ops[at + 1].name == "LOAD_ATTR":
            yield (id(_holder(value)), ops[at + 1].arg), _Use(_How.CHANGE, scope, index)
        else:
            for how in _classify(ops, at, value):
                yield (id(owner), name), _Use(how, scope, index)


def _holder(value: Any) -> Any:
    return vars(value) if is_user_module(value) else value


def _is_in_place(op: Op) -> bool:
    return op.name == "BINARY_OP" and op.arg >= _FIRST_IN_PLACE_OPERATOR


def _counts(ops: Sequence[Op]) -> bool:
    """As in `count + 1`."""
    steps = ((first.arg, op) for first, op in pairwise(ops) if first.name == "LOAD_CONST")
    return any(type(step) is int and op.name == "BINARY_OP" and op.arg in _ADDITIONS for step, op in steps)


def _is_none_test(ops: Sequence[Op]) -> bool:
    return ops[0][:2] == ("LOAD_CONST", None) and ops[-1].name == "IS_OP"


def _classify(ops: Sequence[Op], at: int, value: Any) -> list[_How]:
    """What the operations from `at` on do with the value that was just loaded."""
    op = ops[at]
    if op.name == "LOAD_ATTR":
        if op.arg in _ADDING or op.arg in _REMOVING:
            return [_How.CHANGE]
        if op.arg in _TAKING:
            return [_How.CHANGE, _How.READ]
        if op.arg == "setdefault":
            return [_How.PUT, _How.FETCH]
        return [_how_fetched(ops, at) if op.arg == "get" else _How.READ]
    if op.name == "CONTAINS_OP":
        return [_How.CONTAINS]
    if op.name in ("TO_BOOL", "UNARY_NOT") or "JUMP" in op.name or _is_none_test(ops[at : at + 2]):
        return [_How.TEST]
    depth = 0
    for index in range(at, len(ops)):
        op = ops[index]
        if depth == 1:
            if op.name == "STORE_SUBSCR":
                return [_How.PUT]
            if op.name == "DELETE_SUBSCR" or op[:2] == ("COPY", 2) or _is_in_place(op):
                return [_How.CHANGE]
            if op.name == "BINARY_SUBSCR":
                after = ops[index + 1]
                if after.name == "LOAD_ATTR" and after.arg in _ADDING:
                    return [_How.CHANGE]
                # A defaultdict's factory that is no plain type may number the keys as they come.
                numbers_keys = not isinstance(getattr(value, "default_factory", None) or list, type)
                return [_How.PUT, _How.FETCH] if numbers_keys else [_How.FETCH]
        depth += op.effect
        if depth < 1:
            break
    return [_How.READ]


def _how_fetched(ops: Sequence[Op], at: int) -> _How:
    """`if seen.get(key):` has no use for the value."""
    depth = 0
    for index in range(at + 1, len(ops) - 1):
        depth += ops[index].effect
        if ops[index].name == "CALL" and depth < 0:
            after = ops[index + 1 : index + 3]
            is_test = after[0].name.startswith(("TO_BOOL", "UNARY_NOT", "POP_JUMP")) or _is_none_test(after)
            return _How.CONTAINS if is_test else _How.FETCH
    return _How.FETCH


def _is_scratch(uses: list[_Use]) -> bool:
    """Whether one function alone uses the place, and always sets it before anything else."""
    first = min(uses, key=lambda use: use.at)
    is_local = all(use.scope.code is first.scope.code for use in uses)
    return is_local and first.how is _How.ASSIGN and not any(op.is_jump for op in first.scope.ops[: first.at])


def _fills_a_memo(write: _Use, uses: list[_Use], tests: list[_Use]) -> bool:
    """Whether a write happens only while the place is unset, or only for a key that is missing."""
    if any(_can_skip(test, write) for test in tests):
        return True
    kinds = {use.how for use in uses}
    if write.how is not _How.PUT or _How.FETCH not in kinds or _How.READ in kinds:
        return False
    guards = [use for use in uses if use.how in (_How.CONTAINS, _How.FETCH)]
    return any(guard.at == write.at or _can_skip(guard, write) for guard in guards)


def _jumps_if_set(test: Op, jump: Op) -> bool:
    is_negated = test[:2] in (("CONTAINS_OP", 1), ("IS_OP", 0))  # `not in`, `is`
    return jump.name.endswith(("IF_NOT_NONE", "IF_FALSE" if is_negated else "IF_TRUE"))


def _can_skip(guard: _Use, write: _Use) -> bool:
    if guard.scope.code is not write.scope.code or guard.at >= write.at:
        return False
    between = write.scope.ops[guard.at : write.at]
    if (at := next((at for at, op in enumerate(between) if op.is_jump), None)) is not None:
        # A memo asks whether a value is there, and not how large it is.
        if guard.how is _How.FETCH and between[at - 1].name == "COMPARE_OP" and _counts(between[at:]):
            return False
        if between[at].arg > write.at:
            return True
        if _jumps_if_set(between[at - 1], between[at]):
            return False
    return any(op.name in ("RETURN_VALUE", "PUSH_EXC_INFO", "JUMP_BACKWARD") for op in between)
