"""Hands the state that a function carries from one split of a DatasetDict on to the next, as a plain loop would."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field

from oncemap.steps.calls import Transformed
from oncemap.steps.function import LoadedFunction, ShippedFunction

_relays: ContextVar[dict[object, "Relay"] | None] = ContextVar("relays", default=None)


@contextmanager
def across_splits() -> Iterator[None]:
    """Within it, the steps of one function follow each other."""
    token = _relays.set({})
    try:
        yield
    finally:
        _relays.reset(token)


def relay_of(function: object) -> "Relay | None":
    relays = _relays.get()
    parts = (function.function, function.transform) if isinstance(function, Transformed) else (function,)
    return None if relays is None else relays.setdefault(tuple(map(id, parts)), Relay(function))


@dataclass
class Relay:
    function: object  # Holding it keeps its id from being reused.
    inputs: list[str] = field(default_factory=list)  # the identity of each split
    reruns: list[Callable[[], object]] = field(default_factory=list)
    is_sequential: bool = False  # Whether a split has turned out to be.
    _copy: LoadedFunction | None = None
    _splits_begun: int = 0  # by that copy

    def copy_for(self, split: int, load: Callable[[], LoadedFunction]) -> LoadedFunction:
        """It has seen the splits before. Where those came from the cache, it has to run on them now."""
        if self._copy is None or self._splits_begun != split:
            self._copy = load()
            for earlier, rerun in enumerate(self.reruns[:split]):
                self._splits_begun = earlier
                rerun()
        self._splits_begun = split + 1
        self._copy.sandbox.watcher.keep_all_inputs()
        return self._copy


@dataclass(frozen=True)
class Relayed(ShippedFunction):
    """Only for the inline executor."""

    relay: Relay
    split: int

    @classmethod
    def of(cls, relay: Relay, split: int, shipped: ShippedFunction) -> "Relayed":
        return cls(**vars(shipped), relay=relay, split=split)

    def load(self) -> LoadedFunction:
        return self.relay.copy_for(self.split, super().load)
