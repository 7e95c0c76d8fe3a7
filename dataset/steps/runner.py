"""A step on the driver: one look at its manifest, or else its blocks on an executor."""

import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field, replace
from itertools import accumulate
from typing import Any

import pyarrow as pa

from oncemap.blocks import Block, BlockList
from oncemap.cache.digest import key_of
from oncemap.cache.fingerprint import Part
from oncemap.cache.inputs import Entry, Input
from oncemap.cluster.choose import Placement
from oncemap.cluster.failure import WorkerError
from oncemap.cluster.progress import Progress
from oncemap.cluster.scheduler import ItemFailedError, Scheduler
from oncemap.lineage import Made
from oncemap.origin import describe_origin
from oncemap.reader import Reader
from oncemap.settings import Settings
from oncemap.stats import StepStats
from oncemap.steps.assemble import Edits
from oncemap.steps.change import Edit
from oncemap.steps.function import StudiedFunction
from oncemap.steps.history import History, Run
from oncemap.steps.worker import FailedRows, Outcome, Piece, StepJob, Transform


@dataclass(frozen=True)
class RunOptions:
    """How a step runs. None of this changes its rows or its key."""

    num_proc: int | None = None
    desc: str | None = None
    keep_in_memory: bool = False
    reuse: bool = True
    max_run_rows: int = 1000
    min_run_rows: int = 1


@dataclass(frozen=True)
class Step:
    kind: str
    function: StudiedFunction
    transform: Transform
    parameters: Mapping[str, Any]  # whatever else shapes the calls
    reads: Sequence[str]  # in the schema's order
    blocks: Sequence[Block]
    assemble: Callable[[Edits], tuple[pa.Schema, Sequence[Block]]]
    check: Callable[[Edit], None] = lambda edit: None
    is_positional: bool = False
    is_sequential: bool = False  # Each row's result may depend on all before it.
    guards_state: bool = False  # It fails with UnseenStateError if it turns out to be sequential.
    options: RunOptions = field(default_factory=RunOptions)

    @property
    def name(self) -> str:
        return f"{self.kind}({self.function.name})"

    @property
    def key(self) -> str:
        return key_of(self.kind, self.function.key, self.parameters, self.is_sequential)


def manifest_of(step_key: str, source: BlockList, settings: Settings) -> Entry[list[list[Edit]]]:
    return Entry(settings.cache, "steps", key_of(step_key, source.identity), list[list[Edit]])


def run_step(step: Step, source: BlockList, settings: Settings) -> Made:
    began = time.perf_counter()
    manifest = manifest_of(step.key, source, settings)
    found = manifest.recall() if step.options.reuse else None
    if found is None and step.options.reuse and step.guards_state and step.function.found.mutables:
        # An earlier run may have found out that the function carries state.
        found = manifest_of(replace(step, is_sequential=True).key, source, settings).recall()
    stats = StepStats(step.name, 0, len(step.blocks), len(step.blocks), 0, 0, 0, None, "", step.function.fingerprint)
    if found is not None or not step.blocks:
        edits = found.value if found else []
    else:
        run = _Run(step, source, settings)
        edits, stats = run.compute(manifest.changed_inputs(), stats)
        if not step.options.keep_in_memory:
            manifest.remember(edits, run.inputs)
    schema, blocks = step.assemble(edits)
    content = replace(source, schema=schema, blocks=blocks, caches=source.caches_with(settings.cache))
    objects = [made for pieces in edits for edit in pieces for made in edit.objects()]
    return Made(content, objects, replace(stats, rows=content.num_rows, seconds=time.perf_counter() - began))


class _Run:
    def __init__(self, step: Step, source: BlockList, settings: Settings) -> None:
        self._step, self._source, self._settings = step, source, settings
        self._caches = source.caches_with(settings.cache)
        self._edits: list[dict[int, Edit]] = [{} for _ in step.blocks]
        self._computed_blocks: set[int] = set()
        self._rows_computed = self._bytes_written = 0
        self.inputs: dict[Input, None] = {}

    def compute(self, changed_inputs: Sequence[Input], stats: StepStats) -> tuple[list[list[Edit]], StepStats]:
        step, options = self._step, self._step.options
        shipped, classes = step.function.ship(step.guards_state)
        if not options.keep_in_memory:
            self._settings.cache.prepare()
        reason = self._reason(changed_inputs)
        job = StepJob(
            step.key,
            step.transform,
            shipped,
            {name: self._source.schema.field(name).type for name in step.reads},
            self._caches,
            step.is_positional,
            reads_records=options.reuse and not step.is_sequential,
            writes_records=not (options.keep_in_memory or step.is_sequential),
            keeps_in_memory=options.keep_in_memory,
            has_ranks=(options.num_proc or 1) > 1,
            waits_on_network=self._source.is_remote or self._settings.cache.is_remote,
            max_run_rows=options.max_run_rows,
            min_run_rows=options.min_run_rows,
        )
        offsets = [0, *accumulate(block.num_rows for block in step.blocks)]
        pieces = [
            Piece(number, offsets[number], 0, block.num_rows, {name: block.columns[name] for name in step.reads})
            for number, block in enumerate(step.blocks)
        ]
        executor = "inline" if step.is_sequential else self._settings.executor
        placement = Placement(executor, self._settings.address, options.num_proc, step.function.found.words)
        scheduler = Scheduler(job, pieces, placement, in_order=step.is_sequential)
        progress = Progress(options.desc or step.name, offsets[-1], " rows", self._settings.progress)
        try:
            with closing(progress), closing(scheduler.results(progress.advance)) as results:
                for piece, outcome in results:
                    scheduler.add_first([piece.part(*bounds, outcome.block_key) for bounds in outcome.rest])
                    if outcome.edit is not None:
                        if reason and not outcome.is_reused and not self._computed_blocks:
                            progress.say(f"{step.name}: recomputing, {reason}")
                        self._accept(piece, outcome.edit, outcome)
                        progress.advance(outcome.edit.rows_in, outcome.is_reused)
        except ItemFailedError as failed:
            error = self._explained(failed.failure.rebuild(classes), failed.item, failed.failure.detail)
        else:
            return [[edits[start] for start in sorted(edits)] for edits in self._edits], replace(
                stats,
                blocks_reused=len(step.blocks) - len(self._computed_blocks),
                rows_computed=self._rows_computed,
                bytes_written=self._bytes_written,
                executor=scheduler.executor_name,
                reason=reason,
            )
        raise error

    def _reason(self, changed_inputs: Sequence[Input]) -> str:
        step = self._step
        parameters = {name: Part.of(name, key_of(value), value) for name, value in step.parameters.items()}
        columns = {name: self._source.column_identity(name) for name in step.reads}
        # Lambdas all have one name, so they are told apart by what they read.
        name = (step.name, sorted(step.reads) if step.function.name == "<lambda>" else None)
        history = History(
            self._settings.cache, name, Run.of(step.function.parts | parameters, columns, self._source.files)
        )
        if not step.options.keep_in_memory:
            history.record()
        return history.reason(changed_inputs) if step.options.reuse else "load_from_cache_file=False"

    def _accept(self, piece: Piece, edit: Edit, outcome: Outcome) -> None:
        self._step.check(edit)
        self._edits[piece.block][piece.start] = edit
        self.inputs |= dict.fromkeys(outcome.inputs)
        if not outcome.is_reused:
            self._computed_blocks.add(piece.block)
            self._rows_computed += edit.rows_in
            self._bytes_written += sum(made.nbytes for made in edit.objects() if made.data is None)

    def _explained(self, error: BaseException, piece: Piece, rows: FailedRows | None) -> BaseException:
        if rows is None:
            if isinstance(error, WorkerError):
                first, last = piece.offset + piece.start, piece.offset + piece.stop - 1
                error.add_note(f"The task of {self._step.name} began with rows {first:,} to {last:,}.")
            return error
        step = self._step
        first, last = piece.offset + rows.start, piece.offset + rows.stop - 1
        where = f"row {first:,}" if first == last else f"the batch of rows {first:,} to {last:,}"
        with suppress(OSError):
            if origin := describe_origin(step.blocks[piece.block].origin, rows.start, Reader(self._caches)):
                where += f" ({origin})" if first == last else f" (from {origin})"
        lines = [f"{step.name} failed on {where}.", f"  Input: {rows.shown}"]
        if isinstance(error, KeyError) and error.args and error.args[0] not in self._source.schema.names:
            lines.append(f"  The dataset has no column {error.args[0]!r}. Its columns are {self._source.schema.names}.")
        if not (step.options.keep_in_memory or step.is_sequential):
            done = [sum(edit.rows_in for edit in edits.values()) for edits in self._edits]
            finished = sum(count == block.num_rows for count, block in zip(done, step.blocks, strict=True))
            lines.append(f"  {finished:,} of {len(done):,} blocks are finished. All finished rows are cached.")
        error.add_note("\n".join(lines))
        return error
