"""What all of Dataset's methods stand on: its plan and its traits."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self, SupportsInt, TypeVar

import numpy as np
import pyarrow as pa

from oncemap.blocks import BlockList
from oncemap.formats import Format
from oncemap.frames import hide_own_frames
from oncemap.plan.node import Given, Node, Op
from oncemap.rows import Rows
from oncemap.settings import PathLike, Settings, with_pickle_setting
from oncemap.steps.elementwise import Formatting
from oncemap.steps.function import StudiedFunction
from oncemap.steps.op import StepOp, Work
from oncemap.steps.step import Step

T = TypeVar("T")
D = TypeVar("D", bound="Core")
Names = str | Sequence[str]


@dataclass(frozen=True)
class Traits:
    """What a dataset hands on to those made from it."""

    cache_dir: PathLike | None = None
    is_lazy: bool = False
    # It came from a source or a transform of Grain or tf.data, so their rules apply where `datasets` differs.
    holds_elements: bool = False
    seeds: tuple[tuple[int, int], ...] = ()  # each seed upstream, and how many transforms back it is
    format: Format = Format()  # noqa: RUF009


class Core:
    def __init__(self, node: Node, traits: Traits | None = None) -> None:
        self._node, self._traits = node, traits or Traits()
        self._rows: Rows | None = None
        self._exported_to: str | None = None
        self._node_at_epoch_0 = node
        self._epoch: SupportsInt = 0
        if node.is_endless:
            self._traits = replace(self._traits, is_lazy=True)
        if not self._traits.is_lazy:
            try:
                node.evaluate()
            except Exception as error:
                hide_own_frames(error)
                raise
            node.is_eager = True

    @classmethod
    def _of(cls, content: BlockList, **traits: Any) -> Self:
        return cls(Node(Given(content)), Traits(**traits))

    def _then(self, op: Op, *others: "Core", **changes: Any) -> Self:
        """A dataset that is one more operation on this one, and on `others`."""
        everyone: list[Core] = [self, *others]
        traits = replace(
            self._traits,
            is_lazy=any(each._traits.is_lazy for each in everyone),
            holds_elements=any(each._traits.holds_elements for each in everyone),
        )
        return type(self)(Node(op, [each._node for each in everyone]), replace(traits, **changes))

    def _transform(self, op: Op, *others: "Core", **changes: Any) -> Self:
        """Like `_then`, for the operation that a public transform ends with."""
        everyone: list[Core] = [self, *others]
        seeds = sorted(
            ((seed, depth + 1) for each in everyone for seed, depth in each._traits.seeds),
            key=lambda pair: pair[1],
        )
        return self._then(op, *others, seeds=tuple(seeds), **changes)

    def _combined(self, op: Op, *others: "Core") -> Self:
        """For rows from several datasets. As in `datasets`, a format stays only if all have it."""
        is_shared = all(other._traits.format == self._traits.format for other in others)
        return self._transform(op, *others, format=self._traits.format if is_shared else Format())

    def _as_given(self) -> Self:
        """The rows as iteration gives them, for transforms that work on elements."""
        chosen = self._traits.format
        if chosen.is_plain:
            return self
        if not chosen.gives_dicts and chosen.transform is None:
            raise ValueError(f"This transform works on single elements, not in the {chosen.type} format.")
        plain = replace(self._format_for(self._schema) if chosen.type else chosen, transform=None)
        step = self._step(Work(chosen.transform, name=""), Formatting(plain, chosen.transform is not None))
        return self._then(step, holds_elements=True, format=Format())

    def _with(self, **changes: Any) -> Self:
        return type(self)(self._node, replace(self._traits, **changes))

    def _step(self, work: Work, plan: Callable[[StudiedFunction], Step], differs_by_epoch: bool = False) -> StepOp:
        return StepOp(work, plan, self._settings, self._traits.is_lazy, differs_by_epoch)

    def _next_seed(self) -> int | None:
        """For the next transform, derived from those upstream as Grain does it."""
        numbers = [number for seed, depth in self._traits.seeds for number in (seed, depth + 1)]
        return int(np.random.SeedSequence(numbers).generate_state(1, np.uint32)[0]) if numbers else None

    @property
    def _settings(self) -> Settings:
        return Settings.current(self._traits.cache_dir)

    @property
    def _content(self) -> BlockList:
        return self._node.content

    @property
    def _schema(self) -> pa.Schema:
        return self._first_schema(in_pieces=True)

    @property
    def _names_in_first_block(self) -> list[str]:
        """For what decides values. How much of a block comes first depends on the pace and on the cache."""
        return list(self._first_schema(in_pieces=False).names)

    def _first_schema(self, in_pieces: bool) -> pa.Schema:
        if self._node.is_eager:
            return self._content.schema
        # A lazy dataset's types are those of its first rows.
        for part in self._node.stream(in_pieces):
            if part.blocks:
                break
        return part.schema

    def _format_for(self, schema: pa.Schema) -> Format:
        return self._traits.format.for_schema(schema)

    def _read(self, action: Callable[[Rows], T]) -> T:
        def attempt() -> T:
            if self._rows is None or self._rows.content is not self._content:
                self._rows = Rows(self._content)
            return with_pickle_setting(action)(self._rows)

        return self._node.repairing(attempt)

    def __reduce__(self) -> tuple[Any, ...]:
        return object.__new__, (type(self),), {**vars(self), "_rows": None}

    def __fingerprint__(self) -> object:
        return self._content.identity, self._traits.format, *self._traits.seeds


def checked_datasets(datasets: Sequence[D]) -> Sequence[D]:
    if not datasets or not all(isinstance(each, Core) for each in datasets):
        raise ValueError("Pass a list of one or more Datasets. From a DatasetDict, pick the splits: ds['train'].")
    return datasets


def names_of(names: Names) -> tuple[str, ...]:
    return (names,) if isinstance(names, str) else tuple(names)


def at_least(minimum: int, **arguments: Any) -> None:
    for name, value in arguments.items():
        if not isinstance(value, int | np.integer) or value < minimum:
            raise ValueError(f"{name} must be a whole number from {minimum}, got {value!r}.")
