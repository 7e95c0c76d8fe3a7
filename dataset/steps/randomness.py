"""Functions that draw from the global random generators of Python, NumPy or torch.

The generator's state when `map` is called is an input like any captured value, and each call is seeded from
it. So a seeded program gives the same rows anywhere, and an unseeded one new rows each time.
"""

import re
import struct
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Any, NamedTuple

from oncemap.cache.fingerprint import fingerprint

_DRAWS = {
    "random": re.compile(r"random(\.(?!Random|SystemRandom)\w+.*)?"),
    "numpy.random": re.compile(r"numpy\.random(\.(?!default_rng|[A-Z]|bit_generator|_|mtrand)\w+.*)?"),
    "torch": re.compile(r"torch\.(rand(n|int|perm)?(_like)?|bernoulli|multinomial|normal|poisson|manual_seed)"),
}
_SEEDS = ("random.seed", "numpy.random.seed", "torch.manual_seed")
_FRESH_ENTROPY = re.compile(
    r"uuid\.uuid[147]|secrets\..*|os\.urandom|posix\.urandom|random\.(System)?Random|"
    r"numpy\.random\.(\w+\.)?(default_rng|RandomState)"
)


class _Generator(NamedTuple):
    get_state: Callable[[], Any]
    set_state: Callable[[Any], object]
    seed: Callable[[int, int], object]  # from a 64-bit stream number and a row index
    draw: Callable[[], object]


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


def take_states(library_names: Collection[str]) -> dict[str, str]:
    """Digests the states that decide the draws, and moves them on, so that the next step draws otherwise."""
    digests = {}
    for name in generators_used(library_names):
        # A function that seeds the generator itself does not depend on its state.
        if not any(seed in library_names and seed.startswith(name) for seed in _SEEDS):
            generator = _generator(name)
            digests[name] = fingerprint(generator.get_state())
            generator.draw()
    return digests


@contextmanager
def seeding(names: Collection[str], key: str) -> Iterator[Callable[[int], None] | None]:
    """Gives what to call before each call of the function. The program's own streams are put back after."""
    generators = [_generator(name) for name in names]
    states = [generator.get_state() for generator in generators]
    stream = int(key[:16], 16)

    def seed(index: int) -> None:
        for generator in generators:
            generator.seed(stream, index)

    try:
        yield seed if generators else None
    finally:
        for generator, state in zip(generators, states, strict=True):
            generator.set_state(state)
