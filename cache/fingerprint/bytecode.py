"""Bytecode as a list of operations that reads the same on Python 3.11 to 3.13."""

import dis
from collections.abc import Iterator, Sequence
from functools import lru_cache
from types import CodeType
from typing import Any, NamedTuple

# These follow line breaks, name order or how a call is set up, and never decide a result.
_SILENT = frozenset({"NOP", "RESUME", "EXTENDED_ARG", "PRECALL", "PUSH_NULL", "MAKE_CELL", "COPY_FREE_VARS"})
_SPELLED_OUT = {
    "LOAD_METHOD": ("LOAD_ATTR",),
    "LOAD_FAST_CHECK": ("LOAD_FAST",),
    "LOAD_FAST_LOAD_FAST": ("LOAD_FAST", "LOAD_FAST"),
    "STORE_FAST_LOAD_FAST": ("STORE_FAST", "LOAD_FAST"),
    "STORE_FAST_STORE_FAST": ("STORE_FAST", "STORE_FAST"),
}
_JUMPS = frozenset(dis.hasjrel + dis.hasjabs)
_VARIABLES = frozenset(dis.haslocal + dis.hasfree)
_ANNOTATIONS_FLAG = 4

VARIABLE_LOADS = ("LOAD_FAST", "LOAD_DEREF")
GLOBAL_LOADS = ("LOAD_GLOBAL", "LOAD_NAME")


class Op(NamedTuple):
    name: str
    arg: Any  # A name, a constant, a number, or for a jump the index of its target.
    effect: int = 0  # On the depth of the stack, when it does not jump.
    is_variable: bool = False
    is_jump: bool = False
    is_target: bool = False
    is_annotation: bool = False  # Part of building an inner function's annotations.


class Listing(NamedTuple):
    ops: tuple[Op, ...]
    handlers: tuple[tuple[int, ...], ...]  # first op, op after the last, handler, stack depth, lasti


def listing(code: CodeType) -> Listing:
    # Equal code objects can differ in their exception tables and, for NaN or -0.0, in constants.
    return _listing(code, id(code))


@lru_cache(maxsize=4096)
def _listing(code: CodeType, identity: int) -> Listing:
    bytecode = dis.Bytecode(code)
    instructions = list(bytecode)
    silent = _closure_building(instructions)
    ops: list[Op] = []
    index_at: dict[int, int] = {}
    carried = 0
    for position, instruction in enumerate(instructions):
        index_at[instruction.offset] = len(ops)
        carried += dis.stack_effect(instruction.opcode, instruction.arg, jump=False)
        if instruction.opname in _SILENT or position in silent:
            continue
        *leading, last = _spell_out(instruction, code)
        ops += [*leading, last._replace(effect=carried - sum(op.effect for op in leading))]
        carried = 0
    handlers = tuple(
        (index_at[entry.start], index_at.get(entry.end, len(ops)), index_at[entry.target], *entry[3:])
        for entry in bytecode.exception_entries  # type: ignore[attr-defined]
    )
    ops = [op._replace(arg=index_at[op.arg]) if op.is_jump else op for op in ops]
    for target in {op.arg for op in ops if op.is_jump} | {handler[2] for handler in handlers}:
        ops[target] = ops[target]._replace(is_target=True)
    _mark_annotations(ops)
    return Listing(tuple(ops), handlers)


def _spell_out(instruction: dis.Instruction, code: CodeType) -> list[Op]:
    name, opcode = instruction.opname, instruction.opcode
    if name == "RETURN_CONST":
        return [Op("LOAD_CONST", instruction.argval, 1), Op("RETURN_VALUE", None)]
    if opcode in dis.hasconst:
        return [Op(name, code.co_consts[instruction.arg or 0])]
    if opcode in _JUMPS:
        return [Op(name, instruction.argval, is_jump=True)]
    if opcode not in _VARIABLES and opcode not in dis.hasname:
        return [Op(name, instruction.arg)]
    names = _SPELLED_OUT.get(name, (name,))
    args = instruction.argval if len(names) > 1 else [instruction.argval]
    return [
        Op(part, arg, 1 if part == "LOAD_FAST" else -1, is_variable=opcode in _VARIABLES)
        for part, arg in zip(names, args, strict=True)
    ]


def _closure_building(instructions: Sequence[dis.Instruction]) -> set[int]:
    """The instructions that hand cells to an inner function, which come in the order of their names."""
    found: set[int] = set()
    real = [position for position, item in enumerate(instructions) if item.opname != "EXTENDED_ARG"]
    for index, position in enumerate(real):
        inner = instructions[position].argval
        if isinstance(inner, CodeType) and inner.co_freevars:
            found.update(real[index - len(inner.co_freevars) - 1 : index])
    return found


def _mark_annotations(ops: list[Op]) -> None:
    for index, op in enumerate(ops):
        if op.name != "MAKE_FUNCTION":
            continue
        # Python 3.13 sets each attribute with an operation of its own, after making the function.
        stop = index + 1
        while ops[stop].name == "SET_FUNCTION_ATTRIBUTE":
            stop += 1
        setter = next((at for at in range(index, stop) if (ops[at].arg or 0) & _ANNOTATIONS_FLAG), None)
        if setter is None:
            continue
        start, depth = index - 2, ops[index - 2].effect
        while depth < 1 and not ops[start].is_target:
            start -= 1
            depth += ops[start].effect
        if depth == 1 and not any(other.is_target for other in ops[start + 1 : index]):
            for at in [*range(start, index - 1), *([setter] if setter != index else [])]:
                ops[at] = ops[at]._replace(is_annotation=True)
            if setter == index:
                ops[index] = op._replace(arg=op.arg & ~_ANNOTATIONS_FLAG)


class Scope(NamedTuple):
    """A function's code, or code nested in it."""

    code: CodeType
    ops: tuple[Op, ...]
    # For each variable, the number of the scope that it belongs to; CAPTURED if outside the function.
    owners: dict[str, int]


CAPTURED = -1


def scopes(code: CodeType) -> list[Scope]:
    """The function's own scope, which is number 0, and then those nested in it."""
    found: list[Scope] = []

    def enter(code: CodeType, outer: dict[str, int]) -> None:
        owners = dict.fromkeys(code.co_varnames + code.co_cellvars, len(found))
        owners |= {name: outer.get(name, CAPTURED) for name in code.co_freevars}
        found.append(Scope(code, listing(code).ops, owners))
        for op in found[-1].ops:
            if isinstance(op.arg, CodeType):
                enter(op.arg, owners)

    enter(code, {})
    return found


def is_captured(op: Op, scope: Scope) -> bool:
    """Whether an operation is on a global, or on a variable of the function's closure."""
    return scope.owners[op.arg] == CAPTURED if op.is_variable else op.name.endswith(("_GLOBAL", "LOAD_NAME"))


class Access(NamedTuple):
    """`.key`, or `[key]` with a constant."""

    is_item: bool
    key: Any

    def __str__(self) -> str:
        return f"[{self.key!r}]" if self.is_item else f".{self.key}"


def accesses(ops: Sequence[Op], start: int) -> Iterator[tuple[Access, int]]:
    """What is looked up in turn on the value that `ops[start - 1]` loads, each with the index after it."""
    while start < len(ops):
        op = ops[start]
        if op.name == "LOAD_ATTR":
            start += 1
        elif op.name == "LOAD_CONST" and type(op.arg) in (str, int) and ops[start + 1].name == "BINARY_SUBSCR":
            start += 2
        else:
            return
        yield Access(op.name != "LOAD_ATTR", op.arg), start
