"""The steps of Grain and tf.data: the function's result replaces the element, and keeps its exact types."""

import inspect
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from typing import Any, Literal

import numpy as np
import pyarrow as pa

from oncemap.elements import ELEMENT
from oncemap.formats import Format
from oncemap.nests import listed
from oncemap.steps.assemble import ElementAssembly, FilterAssembly
from oncemap.steps.calls import Applied, Context, call_each, filter_change
from oncemap.steps.change import Change, NewColumn
from oncemap.steps.function import StudiedFunction
from oncemap.steps.outputs import BadOutputError, first_unstorable
from oncemap.steps.read_set import row_use
from oncemap.steps.rowwise import MAX_CONCURRENT_CALLS, is_async
from oncemap.steps.step import RunOptions, Step
from oncemap.values.convert import as_dicts, to_values
from oncemap.values.encode import to_array
from oncemap.values.packing import UnstorableError


@dataclass(frozen=True)
class ElementCalling:
    """It is its own plan: called with the studied function, it gives the step."""

    kind: Literal["map", "flat_map", "filter"] = "map"
    name: str | None = None  # of the transform, if not that of the kind
    index: Literal["first", "last"] | None = None
    seed: int | None = None  # for the generator that the function gets
    max_fan_out: int | None = None
    merges_dicts: bool = False  # A dict that is returned for a dict is laid over it.
    may_unpack: bool = False  # A tuple is passed as several arguments, if the function needs several.
    is_async: bool = False
    reuses_output: bool = False
    batch_size = None

    def __call__(self, function: StudiedFunction) -> Step:
        extras = (self.index is not None) + (self.seed is not None)
        calling = replace(
            self,
            may_unpack=self.may_unpack and _takes_more_than(function.callable, 1 + extras),
            is_async=is_async(function.callable),
            reuses_output=bool(function.state.carried),
        )
        reads = None
        if not self.merges_dicts and self.index != "first":
            use = row_use(function.callable, 1 + extras, function.state.changed)
            reads = None if use.returns_row else use.columns
        shaping = ("kind", "index", "seed", "max_fan_out", "merges_dicts", "may_unpack")
        return Step(
            self.name or self.kind,
            calling,
            FilterAssembly() if self.kind == "filter" else ElementAssembly(),
            {name: getattr(calling, name) for name in shaping},
            None if reads is None else frozenset(reads),
            keeps_rows=self.kind == "map",
            is_positional=bool(extras) or reads == set(),
            options=RunOptions(min_run_rows=MAX_CONCURRENT_CALLS if calling.is_async else 1),
        )

    def apply(self, function: Any, arrays: Mapping[str, pa.ChunkedArray], count: int, context: Context) -> Applied:
        values = {name: to_values(array) for name, array in arrays.items()}
        elements = values[ELEMENT] if ELEMENT in values else as_dicts(values, count)
        indices = context.indices
        arguments: list[Iterable[Any]] = [indices, elements] if self.index == "first" else [elements]
        arguments += [indices] * (self.index == "last")
        if self.seed is not None:
            arguments.append(_generators(self.seed, indices))
        if self.may_unpack:
            function = partial(_unpacking, function)
        if self.kind == "flat_map":
            function = partial(_listing, function, self.max_fan_out)
        outputs, error = call_each(function, arguments, indices, context, self.is_async, self.reuses_output)
        if self.merges_dicts:
            outputs = list(map(_merged, elements, outputs))
        while outputs:
            try:
                return Applied([self.change(outputs)], error)
            except BadOutputError as bad:
                outputs, error = outputs[: bad.position], bad.error
        return Applied([], error)

    def change(self, outputs: list[Any]) -> Change:
        if self.kind == "filter":
            return filter_change(outputs)
        is_flat = self.kind == "flat_map"
        try:
            array = to_array(list(chain.from_iterable(outputs)) if is_flat else outputs, exact=True)
        except UnstorableError as error:
            problem = TypeError(f"Cannot store the result: {error}.")
            raise BadOutputError(problem, first_unstorable(outputs, exact=True)) from None
        columns, lengths = {ELEMENT: NewColumn(array, True)}, list(map(len, outputs)) if is_flat else None
        return Change(len(outputs), len(array), columns, is_table=True, is_resized=is_flat, lengths=lengths)


@dataclass(frozen=True)
class Formatting:
    """Makes each row the element that its dataset's format would give."""

    format: Format
    has_transform: bool  # It is the step's function.
    batch_size = None

    def __call__(self, function: StudiedFunction) -> Step:
        return Step("format", self, ElementAssembly(), {"format": self.format.key}, keeps_rows=True)

    def apply(self, function: Any, arrays: Mapping[str, pa.ChunkedArray], count: int, context: Context) -> Applied:
        rows = replace(self.format, transform=function if self.has_transform else None).rows(arrays, count)
        return Applied([ElementCalling().change(rows)])


def _takes_more_than(function: Any, count: int) -> bool:
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError:
        return False
    required = [each for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD and each.default is each.empty]
    return len(required) > count or any(each.kind is each.VAR_POSITIONAL for each in parameters)


def _unpacking(function: Any, element: Any, *extras: Any) -> Any:
    return function(*element, *extras) if type(element) is tuple else function(element, *extras)


def unpacking_if_needed(function: Any) -> Any:
    return partial(_unpacking, function) if _takes_more_than(function, 1) else function


def _listing(function: Any, max_fan_out: int | None, *arguments: Any) -> list[Any]:
    return listed(function(*arguments), max_fan_out)


def _merged(element: Any, output: Any) -> Any:
    if type(element) is not dict or output is element:
        return output
    return element if output is None else {**element, **output} if isinstance(output, Mapping) else output


def _generators(seed: int, indices: Iterable[int]) -> Iterator[np.random.Generator]:
    """For element i, the state of `Generator(Philox(seed, counter=[0, 0, 0, i]))`, as in Grain."""
    bits = np.random.Philox(seed)
    generator, counter = np.random.Generator(bits), [0, 0, 0, 0]
    # Setting a state is ten times faster than making a generator, and faster from lists than from arrays.
    state: Any = {**bits.state, "buffer": [0] * 4}
    state["state"] = {"counter": counter, "key": state["state"]["key"].tolist()}
    for counter[3] in indices:
        bits.state = state
        yield generator
