"""Calls the user's function on some rows. This is the per-row path."""

import copy
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import repeat
from operator import length_hint, truth
from typing import Any, Literal, NamedTuple

from oncemap.elements import ELEMENT
from oncemap.formats import Columns, Format
from oncemap.steps.change import Change
from oncemap.steps.outputs import BadOutputError, Inputs, batch_change, rows_change
from oncemap.values.convert import as_dicts
from oncemap.values.encode import is_column


class Applied(NamedTuple):
    """The changes to the leading rows, and what went wrong at the row after them."""

    changes: list[Change]
    error: BaseException | None = None


class Context(NamedTuple):
    indices: Sequence[int]  # of the rows
    rank: int | None
    before_call: Callable[[int], None] | None  # takes the index of the row
    # By index: concurrent calls that ended after one that failed, each with its arguments. They are not made again.
    waiting: dict[int, Any] | None = None


class Transformed:
    """A function on a dataset that has a transform, which is the user's code too."""

    def __init__(self, function: Any, transform: Any) -> None:
        self.function, self.transform = function, transform

    def __call__(self, batch: Any) -> Any:
        return self.function(self.transform(batch))


@dataclass(frozen=True)
class Calling:
    """How a map or a filter calls its function."""

    kind: Literal["map", "filter"]
    batch_size: int | None  # None for a call per row
    input_columns: tuple[str, ...] | None
    with_indices: bool
    with_rank: bool
    is_async: bool
    changes_row: bool  # or returns it
    reuses_output: bool  # The function may return an object that its next call changes.
    format: Format | None = None

    def apply(self, function: Any, arrays: Columns, count: int, context: Context) -> Applied:
        """With a batch size, the rows are whole batches, but for the last of a block."""
        if ELEMENT in arrays:
            return Applied([], TypeError("These options of map and filter need elements that are dicts."))
        if self.format is not None:
            return self._apply_formatted(function, self.format, arrays, count, context)
        if self.batch_size is None:
            return self._apply_to_rows(function, Inputs(arrays, count), context)
        return self._apply_to_batches(function, None, arrays, count, context)

    def _apply_to_rows(self, function: Any, inputs: Inputs, context: Context) -> Applied:
        indices = context.indices
        extras = [indices] * self.with_indices + [repeat(context.rank, len(indices))] * self.with_rank
        if self.kind == "map":
            inputs.note_state()
        rows = None
        if self.input_columns is not None:
            given = [inputs.values[name] for name in self.input_columns]
            outputs, error = self._call_each(function, [*given, *extras], indices, context)
        elif len(inputs.values) == 1 and not extras and self._can_drop_rows(inputs, context):
            outputs, error = _call_with_one_column(function, *next(iter(inputs.values.items())))
        else:
            rows = as_dicts(inputs.values, inputs.num_rows)
            outputs, error = self._call_each(function, [rows, *extras], indices, context)
        return self._rows_applied(inputs, rows, outputs, error)

    def _rows_applied(self, inputs: Inputs, rows: Any, outputs: list[Any], error: BaseException | None) -> Applied:
        while outputs:
            if len(outputs) < inputs.num_rows:
                inputs.keep_first(len(outputs))
            try:
                if self.kind == "filter":
                    return Applied([filter_change(outputs)], error)
                return Applied([rows_change(inputs, rows and rows[: len(outputs)], outputs, self.changes_row)], error)
            except BadOutputError as bad:
                outputs, error = outputs[: bad.position], bad.error
        return Applied([], error)

    def _can_drop_rows(self, inputs: Inputs, context: Context) -> bool:
        """Whether the calls are plain, and nothing has to be read from a row after its call."""
        needs_rows = self.kind == "map" and (self.changes_row or bool(inputs.mutable))
        return not (needs_rows or self.is_async or self.reuses_output or context.before_call)

    def _apply_to_batches(
        self, function: Any, format: Format | None, arrays: Columns, count: int, context: Context
    ) -> Applied:
        size, sees_edits = self.batch_size or count, format is None and self.input_columns is None
        starts, given, calls = range(0, count, size), [], []
        for start in starts:
            columns, rows = {name: array.slice(start, size) for name, array in arrays.items()}, min(size, count - start)
            inputs = Inputs({} if format else columns, rows)
            # Copies, to see afterwards whether the function changed them.
            batch = format.batch(columns) if format else {name: values.copy() for name, values in inputs.values.items()}
            if self.kind == "map":
                inputs.note_state()
            arguments = [batch] if self.input_columns is None else [batch[name] for name in self.input_columns]
            if self.with_indices:
                arguments.append(list(context.indices[start : start + rows]))
            given.append((inputs, batch if sees_edits else None))
            calls.append(arguments + [context.rank] * self.with_rank)
        indices = [context.indices[start] for start in starts]
        if self.kind == "filter" and not self.is_async:
            function = partial(_call_to_the_end, function)
        outputs, error = self._call_each(function, list(zip(*calls, strict=True)), indices, context)
        changes = []
        try:
            for (inputs, batch), output in zip(given, outputs, strict=False):
                is_filter = self.kind == "filter"
                changes.append(
                    filter_change(_batch_mask(output, inputs.num_rows))
                    if is_filter
                    else batch_change(inputs, batch, output)
                )
        except BadOutputError as bad:
            error = bad.error
        return Applied(changes, error)

    def _apply_formatted(self, function: Any, format: Format, arrays: Columns, count: int, context: Context) -> Applied:
        """As in `datasets`, only what the function returns counts, not what it does to its argument."""
        if isinstance(function, Transformed):
            function, format = function.function, replace(format, transform=function.transform)
        if self.input_columns is not None:
            format = replace(format, columns=None)
        if self.batch_size is not None:
            return self._apply_to_batches(function, format, arrays, count, context)
        rows, indices = format.rows(arrays, count), context.indices
        given: list[Iterable[Any]] = [rows]
        if self.input_columns is not None:
            given = [[row[name] for row in rows] for name in self.input_columns]
        given += [indices] * self.with_indices + [repeat(context.rank, count)] * self.with_rank
        outputs, error = self._call_each(function, given, indices, context)
        return self._rows_applied(Inputs({}, count), None, outputs, error)

    def _call_each(
        self, function: Any, arguments: list[Iterable[Any]], indices: Sequence[int], context: Context
    ) -> tuple[list[Any], BaseException | None]:
        return call_each(function, arguments, indices, context, self.is_async, self.reuses_output)


def call_each(
    function: Any,
    arguments: list[Iterable[Any]],
    indices: Sequence[int],
    context: Context,
    is_async: bool,
    reuses_output: bool,
) -> tuple[list[Any], BaseException | None]:
    outputs: list[Any] = []
    try:
        if is_async:
            if context.before_call is not None:
                context.before_call(indices[0])
            _await_each(function, list(zip(*arguments, strict=True)), indices, context.waiting, outputs)
        elif context.before_call is not None or reuses_output:
            for index, *given in zip(indices, *arguments, strict=True):
                if context.before_call is not None:
                    context.before_call(index)
                output = function(*given)
                is_row = bool(given) and output is given[0]
                outputs.append(copy.deepcopy(output) if reuses_output and not is_row else output)
        elif len(arguments) == 1:
            # Not `map`, which would take a StopIteration from the function for the end of the rows.
            for argument in arguments[0]:
                outputs.append(function(argument))
        else:
            for each in zip(*arguments, strict=True):
                outputs.append(function(*each))
    except BaseException as error:
        return outputs, error
    return outputs, None


def _call_with_one_column(function: Any, name: str, values: list[Any]) -> tuple[list[Any], BaseException | None]:
    """The usual case. A dict that is freed at once is reused, and never wakes the garbage collector."""
    outputs = []
    try:
        for value in values:
            outputs.append(function({name: value}))
    except BaseException as error:
        return outputs, error
    return outputs, None


def _call_to_the_end(function: Any, *arguments: Any) -> Any:
    """A generator runs the user's code only as it is read."""
    output = function(*arguments)
    return list(output) if isinstance(output, Iterator) else output


def _await_each(
    function: Any,
    calls: list[tuple[Any, ...]],
    indices: Sequence[int],
    waiting: dict[int, Any] | None,
    outputs: list[Any],
) -> None:
    from oncemap.steps.event_loop import run_concurrently

    ended = {} if waiting is None else waiting
    # Rows that have a result are finished first, so that each is converted again only a few times.
    fresh = {index: given for index, given in zip(indices, calls, strict=True) if index not in ended}
    fresh = {} if indices[0] in ended else fresh
    results = run_concurrently([(function, given) for given in fresh.values()])
    ended |= {index: (fresh[index], result) for index, result in zip(fresh, results, strict=True)}
    for index, given in zip(indices, calls, strict=True):
        if index not in ended:
            return
        used, output = ended.pop(index)
        if isinstance(output, BaseException):
            raise output
        if used is not given and type(given[0]) is dict:
            given[0].clear()
            given[0].update(used[0])
        outputs.append(given[0] if output is used[0] else output)


def _batch_mask(output: Any, count: int) -> list[Any]:
    if not is_column(output) or len(output) != count:
        found = f"{len(output)} values" if is_column(output) else f"a {type(output).__name__}"
        message = f"A batched filter must return one truth value for each of its {count} rows, but returned {found}."
        raise BadOutputError(ValueError(message) if is_column(output) else TypeError(message))
    as_list = getattr(output, "to_pylist", None) or getattr(output, "tolist", None)
    return list(as_list() if as_list else output)


def filter_change(outputs: list[Any]) -> Change:
    remaining = iter(outputs)
    try:
        mask = bytes(map(truth, remaining))
    except Exception as error:
        raise BadOutputError(error, len(outputs) - length_hint(remaining) - 1) from None
    return Change(len(mask), mask.count(1), mask=mask)
