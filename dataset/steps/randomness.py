"""Functions that draw from the global random generators of Python, NumPy or torch.

The generator's state when `map` is called is an input like any captured value, and each call is seeded from
it. So a seeded program gives the same rows anywhere, and an unseeded one new rows each time.
"""

import re
import struct
import sys
import threading
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from importlib import import_module
from inspect import isroutine
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

from oncemap.cache.fingerprint import Fingerprint, fingerprint
from oncemap.cache.fingerprint.bindings import captured_values
from oncemap.cache.fingerprint.bytecode import Op, scopes
from oncemap.cache.fingerprint.rules import global_generator

_DRAWS = {
    "random": re.compile(r"random(\.(?!Random|SystemRandom)\w+.*)?"),
    "numpy.random": re.compile(
        r"numpy\.random(\.(?!default_rng|[A-Z]|bit_generator|_|mtrand)\w+.*)?|scipy\.stats\._.*\.rvs"
    ),
    "torch": re.compile(r"torch\.(rand(n|int|perm)?(_like)?|bernoulli|multinomial|normal|poisson|manual_seed)"),
}
_SEEDS = ("random.seed", "numpy.random.seed", "torch.manual_seed")
_LOADS = ("LOAD_GLOBAL", "LOAD_ATTR", "LOAD_DEREF")
_ENTRY_METHODS = ("__call__", "map", "map_with_index", "random_map", "flat_map", "filter")
_FRESH_ENTROPY = re.compile(
    r"uuid\.uuid[147]|secrets\..*|os\.urandom|posix\.urandom|random\.(System)?Random|"
    r"numpy\.random\.(\w+\.)?(default_rng|RandomState)"
)


class _Generator(NamedTuple):
    get_state: Callable[[], Any]
    set_state: Callable[[Any], object]
    seed: Callable[[int, int], object]  # from a 64-bit stream number and a row index
    draw: Callable[[], Any]


def _generator(name: str) -> _Generator:
    module: Any = import_module(name)
    if name == "random":
        return _Generator(module.getstate, module.setstate, lambda s, at: module.seed(s << 64 | at), module.random)
    if name == "numpy.random":
        return _Generator(
            module.get_state,
            module.set_state,
            lambda stream, at: module.seed(struct.unpack("4I", struct.pack("2Q", stream, at))),
            module.random,
        )
    # torch uses 32 bits of a seed; consecutive ones cannot collide.
    return _Generator(
        module.get_rng_state,
        module.set_rng_state,
        lambda stream, at: module.default_generator.manual_seed((stream + at) % 2**63),
        lambda: module.rand(1),
    )


def generators_used(library_names: Collection[str]) -> tuple[str, ...]:
    return tuple(name for name, pattern in _DRAWS.items() if any(map(pattern.fullmatch, library_names)))


def uses_fresh_entropy(library_names: Collection[str]) -> bool:
    """If so, two blocks with equal rows must not share a result."""
    return any(map(_FRESH_ENTROPY.fullmatch, library_names))


def take_states(found: Fingerprint, entry: str, is_model: bool) -> dict[str, str]:
    """Digests the states that decide the draws, and moves them on, so that the next step draws otherwise."""
    digests = {}
    for name in generators_used(found.library_names):
        names_seed = any(seed in found.library_names and seed.startswith(name) for seed in _SEEDS)
        # A function that seeds the generator itself does not depend on its state.
        if not (
            names_seed and _always_seeds(name, found.functions, {entry, *_ENTRY_METHODS, *["__init__"] * is_model})
        ):
            generator = _generator(name)
            digests[name] = fingerprint(generator.get_state())
            generator.draw()
    return digests


def _always_seeds(generator: str, functions: Sequence[FunctionType], entry_methods: set[str]) -> bool:
    """Whether a call comes to a seeding, by itself or through helpers, with no condition on the way."""
    named = {
        each: {op.arg for scope in scopes(each.__code__) for op in scope.ops if op.name in _LOADS} for each in functions
    }
    seeders, certain = {f"{generator}.seed"}, {each: set(_certainly_used(each)) for each in functions}
    while more := {each.__name__ for each, names in certain.items() if names & seeders} - seeders:
        seeders |= more

    def is_entry(function: FunctionType) -> bool:
        is_method = "." in function.__qualname__.rpartition("<locals>.")[2]
        is_helper = any(function.__name__ in names for other, names in named.items() if other is not function)
        return function.__name__ in entry_methods if is_method else not is_helper

    return any(is_entry(function) and certain[function] & seeders for function in functions)


def _certainly_used(function: FunctionType) -> Iterator[str]:
    """The names that no branch skips and no draw precedes. Seeding is named as in "numpy.random.seed"."""
    known = captured_values(function)
    for scope in scopes(function.__code__):
        skipped_until, drawn = 0, set()
        for at, op in enumerate(scope.ops):
            if op.is_jump and op.name != "FOR_ITER":
                skipped_until = max(skipped_until, op.arg)
            elif op.name in (*_LOADS, "IMPORT_FROM"):
                generator, member = _generators_member(scope.ops[at - 1], op, known)
                if generator and member not in ("seed", "manual_seed"):
                    drawn |= {generator} - {"torch"}
                elif at >= skipped_until and generator not in drawn:
                    yield f"{generator}.seed" if generator else op.arg


def _generators_member(before: Op, op: Op, known: Mapping[str, Any]) -> tuple[str | None, str]:
    """The generator whose function an operation loads, if any, and the name of that."""
    if op.name in ("LOAD_GLOBAL", "LOAD_DEREF"):
        value = known.get(op.arg)
        name = str(getattr(value, "__name__", "")) if isroutine(value) else ""
        if name == "manual_seed":
            return "torch", name
        is_numpys = name == "seed" and value is getattr(sys.modules.get("numpy.random"), "seed", None)
        return "numpy.random" if is_numpys else global_generator(getattr(value, "__self__", ())), name
    owner = known.get(str(before.arg))
    module = owner.__name__ if isinstance(owner, ModuleType) else str(before.arg)
    module = "numpy.random" if before[:2] == ("LOAD_ATTR", "random") else module
    return module if module in _DRAWS else None, op.arg


@contextmanager
def seeding(names: Collection[str], key: str) -> Iterator[Callable[[int], None] | None]:
    """Gives what to call before each call of the function."""
    stream = int(key[:16], 16)

    def seed(index: int) -> None:
        for generator in generators:
            generator.seed(stream, index)

    with _borrowed(names) as generators:
        yield seed if generators else None


@contextmanager
def shielding(key: str, index: int) -> Iterator[None]:
    """For what libraries draw in the program's own process, which must go on alike after a hit and a miss."""
    # From another thread, that would upset the program's own draws.
    is_main = threading.current_thread() is threading.main_thread()
    with _borrowed([name for name in _DRAWS if name in sys.modules and is_main]) as generators:
        for generator in generators:
            generator.seed(int(key[:16], 16) ^ int(float(generator.draw()) * 2**53), index)
        yield


@contextmanager
def _borrowed(names: Collection[str]) -> Iterator[list[_Generator]]:
    generators = list(map(_generator, names))
    states = [generator.get_state() for generator in generators]
    try:
        yield generators
    finally:
        for generator, state in zip(generators, states, strict=True):
            generator.set_state(state)
