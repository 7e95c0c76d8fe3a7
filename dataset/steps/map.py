"""`map` and `filter`: from their arguments to a step."""

import inspect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Literal, NamedTuple

from oncemap.blocks import Block, BlockList, in_whole_batches, join_blocks
from oncemap.cache.store import MissingObjectError
from oncemap.frames import warn
from oncemap.lineage import Made
from oncemap.settings import PathLike, Settings
from oncemap.steps.assemble import MapAssembly, assemble_filter
from oncemap.steps.calls import Calling
from oncemap.steps.function import StudiedFunction, UnseenStateError
from oncemap.steps.read_set import RowUse, row_use
from oncemap.steps.runner import RunOptions, Step, manifest_of, run_step

_MAX_CONCURRENT_CALLS = 1000
_CARRIES = (
    "{step} carries {names} from one row to the next, so it runs in one process, in order, and is cached only as a "
    "whole. Pass stateful=True to confirm that, or stateful=False if no row's result depends on earlier rows."
)
_DISCARDS = (
    "{step} changes {names}, but runs on a copy, so your own stays as it is. Return such values as a column, or "
    "pass stateful=False to confirm that they are not needed."
)


@dataclass(frozen=True)
class Request:
    """The arguments of one call of `map` or `filter`."""

    kind: Literal["map", "filter"]
    function: Any
    with_indices: bool = False
    with_rank: bool = False
    input_columns: tuple[str, ...] | None = None
    batched: bool = False
    batch_size: int | None = 1000
    drop_last_batch: bool = False
    fn_kwargs: Mapping[str, Any] = field(default_factory=dict)
    version: str | None = None
    depends_on: Any = None
    stateful: bool | None = None
    assembly: MapAssembly = field(default_factory=MapAssembly)
    options: RunOptions = field(default_factory=RunOptions)

    def __post_init__(self) -> None:
        for name, value in (("num_proc", self.options.num_proc), ("writer_batch_size", self.options.max_run_rows)):
            if value is not None and (not isinstance(value, int) or value < 1):
                raise ValueError(f"{name} must be a whole number from 1, or None; got {value!r}.")
        if self.batched and not isinstance(self.batch_size, int | None):
            raise ValueError(f"batch_size must be a whole number, or None for all rows; got {self.batch_size!r}.")


class _FirstRun(NamedTuple):
    step_keys: list[str]
    function_key: str
    random_states: Mapping[str, str]


class FunctionRecipe:
    """Runs a request on its input: now, and again if the result has to be repaired."""

    def __init__(self, request: Request, cache_dir: PathLike | None) -> None:
        self._request = request
        self._settings = Settings.current(cache_dir)
        self._first: _FirstRun | None = None

    def __call__(self, inputs: Sequence[BlockList], repairing: bool) -> Made:
        request, (source,) = self._request, inputs
        function = StudiedFunction(
            request.function,
            request.fn_kwargs,
            request.version,
            request.depends_on,
            self._settings,
            self._first.random_states if self._first else None,
        )
        step = _plan(request, function, source)
        if self._first is None:
            _warn_of_state(request, step)
            return self._run_first(step, source)
        if repairing:
            for key in self._first.step_keys:
                manifest_of(key, source, self._settings).forget()
        if function.key != self._first.function_key:
            raise MissingObjectError(
                f"Cached results of {step.name} are missing or damaged, and cannot be made again in this process: "
                "the function or something that it uses has changed since. Run the program again."
            )
        return run_step(replace(step, options=replace(step.options, reuse=True)), source, self._settings)

    def _run_first(self, step: Step, source: BlockList) -> Made:
        keys = [replace(step, is_sequential=is_sequential).key for is_sequential in {step.is_sequential, True}]
        self._first = _FirstRun(keys, step.function.key, step.function.random_states)
        try:
            return run_step(step, source, self._settings)
        except UnseenStateError as error:
            warn(_CARRIES.format(step=step.name, names=_listed(error.args)))
        self._request = replace(self._request, stateful=True)
        return self._run_first(_plan(self._request, step.function, source), source)


def _plan(request: Request, function: StudiedFunction, source: BlockList) -> Step:
    source.require(request.input_columns or (), "input_columns")
    source.require(request.assembly.remove_columns, "remove_columns")
    if request.input_columns is None:
        use = row_use(function.callable, 1 + request.with_indices + request.with_rank, function.state.changed)
    else:
        use = RowUse(set(request.input_columns))
    blocks, batch_size = _batching(request, source)
    is_sequential = bool(function.state.carried) if request.stateful is None else request.stateful
    calling = Calling(
        request.kind,
        batch_size,
        request.input_columns,
        request.with_indices,
        request.with_rank,
        _is_async(function.callable),
        use.changes_row or use.returns_row,
        reuses_output=is_sequential or bool(function.state.carried),
    )
    reads = [name for name in source.schema.names if use.columns is None or name in use.columns]
    is_whole = request.batched and (request.batch_size or 0) <= 0
    parameters = {
        "batch_size": -1 if is_whole else batch_size,
        "drop_last_batch": request.batched and request.drop_last_batch,
        "input_columns": request.input_columns,
        "with_indices": request.with_indices,
        "with_rank": request.with_rank,
    }
    options = request.options
    if calling.is_async:
        options = replace(options, min_run_rows=min(options.max_run_rows, _MAX_CONCURRENT_CALLS))
    step = Step(
        request.kind,
        function,
        calling,
        parameters,
        reads,
        blocks,
        lambda edits: (source.schema, assemble_filter(blocks, edits)),
        # With nothing to read, all blocks of one length would share a result, whatever the function draws on.
        is_positional=request.with_indices or function.is_positional or not reads,
        is_sequential=is_sequential,
        guards_state=request.stateful is None and not is_sequential,
        options=options,
    )
    if request.kind == "filter":
        return step
    assembly = request.assembly
    return replace(
        step, assemble=partial(assembly.assemble, source.schema, blocks), check=partial(assembly.check, source.schema)
    )


def _batching(request: Request, source: BlockList) -> tuple[Sequence[Block], int | None]:
    if not request.batched or not source.blocks:
        return source.blocks, None
    if request.batch_size is None or request.batch_size <= 0:
        return [join_blocks(source.blocks)], source.num_rows
    if request.drop_last_batch:
        return list(in_whole_batches(source.blocks, request.batch_size)), request.batch_size
    return source.blocks, request.batch_size


def _is_async(function: Any) -> bool:
    while isinstance(function, partial):
        function = function.func
    return inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__)


def _warn_of_state(request: Request, step: Step) -> None:
    if request.stateful is not None:
        return
    state = step.function.state
    if state.carried:
        warn(_CARRIES.format(step=step.name, names=_listed(state.carried)))
    elif state.discarded:
        warn(_DISCARDS.format(step=step.name, names=_listed(state.discarded)))


def _listed(names: Sequence[str]) -> str:
    return ", ".join(f"`{name}`" for name in dict.fromkeys(names))
