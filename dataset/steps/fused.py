"""Neighbouring steps of a lazy plan, run on a stream of blocks: each task takes a block through all of them.

They store and find the records that they would as eager steps.
"""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import Any, NamedTuple

from oncemap.blocks import BlockList
from oncemap.cluster.failure import Failure
from oncemap.cluster.feeder import Feeder
from oncemap.cluster.scheduler import ItemFailedError, Scheduler
from oncemap.cluster.work import Placement, Turn
from oncemap.frames import warn
from oncemap.plan.node import Stream
from oncemap.refs import Object, Ref
from oncemap.skipped import SetAside
from oncemap.stats import StepStats
from oncemap.steps.failures import explained
from oncemap.steps.ledger import Ledger
from oncemap.steps.pieces import Done, Outcome, Piece
from oncemap.steps.skipping import set_aside, without_skipped
from oncemap.steps.spares import SpareRecord
from oncemap.steps.view_check import ViewCheck
from oncemap.steps.worker import StepJob


class Stage(NamedTuple):
    job: StepJob
    classes: Sequence[type]  # the user's, for its errors
    ledger: Ledger
    skipped: list[SetAside]  # to add to


class _Leg(NamedTuple):
    """One block, or a piece of it, at one of the steps."""

    number: int
    offset: int
    stage: int
    source: BlockList  # the block as that step gets it
    piece: Piece

    @classmethod
    def whole(cls, number: int, offset: int, stage: int, source: BlockList, jobs: Sequence[StepJob]) -> "_Leg":
        return cls(number, offset, stage, source, next(Piece.of_each(jobs[stage].step, source, offset)))

    @property
    def weight(self) -> int:
        return self.piece.weight

    @property
    def nbytes(self) -> int:
        return self.piece.nbytes

    @property
    def local_copy(self) -> str | None:
        return self.piece.local_copy


class _Passed(NamedTuple):
    """The steps that a task finished for a whole block, and where it stopped."""

    earlier: list[tuple[Piece, Outcome]]
    leg: _Leg
    outcome: Outcome


def _assemble(job: StepJob, source: BlockList, results: Sequence[Done]) -> BlockList:
    content = job.step.assembly.assemble(*without_skipped(source, [results] if results else []))
    return replace(content, caches=source.caches_with(job.settings.cache))


@dataclass(frozen=True)
class _FusedJob:
    jobs: Sequence[StepJob]

    @property
    def waits_on_network(self) -> bool:
        return self.jobs[0].waits_on_network

    def warm_up(self) -> None:
        for job in self.jobs:
            job.warm_up()

    def start(self) -> "_FusedWorker":
        return _FusedWorker(self.jobs)


class _FusedWorker:
    def __init__(self, jobs: Sequence[StepJob]) -> None:
        self._jobs, self._workers = jobs, [job.start() for job in jobs]
        self.waits_on_network = jobs[0].waits_on_network
        self._current: _Leg | None = None

    def prepare(self, leg: _Leg) -> tuple[_Leg, Any]:
        return leg, self._workers[leg.stage].prepare(leg.piece)

    def discard(self, prepared: tuple[_Leg, Any]) -> None:
        self._workers[prepared[0].stage].discard(prepared[1])

    def run(self, prepared: tuple[_Leg, Any], turn: Turn) -> Callable[[], _Passed]:
        """Goes on until the last step, or until one hands back a part of the block or sets rows aside."""
        earlier: list[tuple[Piece, Outcome]] = []
        while True:
            leg = self._current = prepared[0]
            finish = self._workers[leg.stage].run(prepared[1], turn)
            # After a crash, each step has a task of its own, so that the right one is blamed.
            if leg.stage + 1 == len(self._jobs) or turn.crashes:
                self._current = None
                return lambda: _Passed(earlier, leg, finish())
            outcome = finish()
            if (done := outcome.done) is None or done.edit.rows_in < leg.source.num_rows or not done.edit.rows_out:
                self._current = None
                return lambda: _Passed(earlier, leg, outcome)
            earlier.append((replace(leg.piece, columns={}), outcome._replace(done=_without_data(done))))
            source = _assemble(self._jobs[leg.stage], leg.source, [done])
            prepared = self.prepare(_Leg.whole(leg.number, leg.offset, leg.stage + 1, source, self._jobs))

    def describe(self, error: BaseException) -> Failure:
        leg, self._current = self._current, None
        failure = self._workers[leg.stage if leg else 0].describe(error)
        return failure._replace(detail=(leg, failure.detail))


def _up_to_the_first_block(inputs: Stream) -> list[BlockList]:
    """The first part with rows, or else the last, if there is any."""
    taken: list[BlockList] = []
    for part in inputs:
        taken = [part]
        if part.blocks:
            break
    return taken


def _without_data(done: Done) -> Done:
    is_in_memory = any(made.data is not None for made in done.edit.objects())
    return Done(type(done.edit)(done.edit.rows_in, done.edit.rows_out)) if is_in_memory else done


@dataclass
class _Underway:
    origin: Ref  # of the block as it came in
    source: BlockList | None = None  # of the step that it is at
    results: dict[int, Done] = field(default_factory=dict)
    rows_delivered: int = 0
    is_at_last_step: bool = False
    result: BlockList | None = None


@dataclass
class _Totals:
    blocks: int = 0
    rows: int = 0
    objects: list[Object] = field(default_factory=list)


class FusedRun:
    def __init__(self, stages: Sequence[Stage], placement: Placement) -> None:
        self._stages, self._placement = stages, placement
        self._records = [
            SpareRecord(job.settings.cache, job.step.key) if job.step.has_use_for_spares else None for job, *_ in stages
        ]
        spares = [record.spares if record else None for record in self._records]
        self._jobs = [replace(stage.job, spares=each) for stage, each in zip(stages, spares, strict=True)]
        self._totals = [_Totals() for _ in stages]
        self._view_checks = [ViewCheck(job.step.name, placement) for job in self._jobs]
        self._underway: dict[int, _Underway] = {}
        self._delivered = 0
        self._last_input: BlockList | None = None

    def stream(self, inputs: Stream, in_pieces: bool) -> Stream:
        leading = _up_to_the_first_block(inputs)
        if any(part.is_remote for part in leading):
            self._jobs = [replace(job, waits_on_network=True) for job in self._jobs]
        scheduler = Scheduler(_FusedJob(self._jobs), [], 0, self._placement, in_order=self._jobs[0].step.is_sequential)
        self._stages[-1].ledger.scheduler = scheduler
        with ExitStack() as stack:
            for stage in self._stages:
                stack.enter_context(stage.ledger.running())
            try:
                yield from self._run(scheduler, chain(leading, inputs), in_pieces)
            except GeneratorExit:
                self._finish()
                raise
        self._finish()

    def _run(self, scheduler: Scheduler, inputs: Stream, in_pieces: bool) -> Stream:
        feeder = Feeder(scheduler, self._legs(inputs))
        feeder.top_up(0)
        try:
            with closing(scheduler.results(lambda: None)) as results:
                for _, (earlier, leg, outcome) in results:
                    for stage, passed in enumerate([*earlier, (leg.piece, outcome)], leg.stage - len(earlier)):
                        self._count(stage, leg.number, *passed)
                    following = self._advance(leg, outcome)
                    scheduler.add_later(following[0]) if outcome.is_taken else scheduler.add_first(following)
                    scheduler.keep_busy()
                    yield from self._ready(in_pieces)
                    feeder.top_up(self._delivered)
        except ItemFailedError as failed:
            error = self._explained(failed)
        else:
            if not self._delivered and self._last_input is not None:
                yield self._through(0, self._last_input)
            return
        raise error

    def _count(self, stage: int, block: int, piece: Piece, outcome: Outcome) -> None:
        self._view_checks[stage](outcome.inputs)
        totals = self._totals[stage]
        totals.blocks += piece.block_key is None
        if record := self._records[stage]:
            record.note(piece, outcome)
        # Nothing that grows is kept of a stream that may be endless.
        if outcome.done is not None and not self._jobs[stage].step.options.keep_in_memory:
            self._stages[stage].ledger.count(block, outcome.done, outcome.is_reused)
            totals.rows += outcome.done.edit.rows_out
            totals.objects += outcome.done.edit.objects()

    def _finish(self) -> None:
        for stage, totals, record in zip(self._stages, self._totals, self._records, strict=True):
            stats = StepStats(stage.job.step.name, totals.rows, totals.blocks, 0, 0, 0, 0, None)
            stage.ledger.finish(stage.ledger.counted(stats), totals.objects)
            if record is not None and not sys.is_finalizing():
                record.save()

    def _legs(self, inputs: Stream) -> Iterator[_Leg]:
        number = offset = 0
        for self._last_input in inputs:
            for block in self._last_input.blocks:
                self._underway[number] = _Underway(block.origin)
                source = replace(self._last_input, blocks=[block], files=())
                yield _Leg.whole(number, offset, 0, source, self._jobs)
                number, offset = number + 1, offset + block.num_rows

    def _advance(self, leg: _Leg, outcome: Outcome) -> list[_Leg]:
        """Returns the work that follows from it."""
        block = self._underway[leg.number]
        block.source, block.is_at_last_step = leg.source, leg.stage + 1 == len(self._jobs)
        if outcome.done is not None:
            block.results[leg.piece.start] = outcome.done
            self._note_skipped(leg, outcome.done)
        if sum(done.rows for done in block.results.values()) < leg.source.num_rows:
            return [leg._replace(piece=leg.piece.part(*bounds, outcome.block_key)) for bounds in outcome.rest]
        result = _assemble(self._jobs[leg.stage], leg.source, [block.results[at] for at in sorted(block.results)])
        if block.is_at_last_step or not result.blocks:
            block.result = self._through(leg.stage + 1, result)
            return []
        block.results = {}
        return [_Leg.whole(leg.number, leg.offset, leg.stage + 1, result, self._jobs)]

    def _note_skipped(self, leg: _Leg, done: Done) -> None:
        stage = self._stages[leg.stage]
        if done.skipped and not stage.skipped:
            warn(f"{stage.job.step.name} is skipping rows; see ds.errors. The first: {done.skipped[0].error}")
        stage.skipped.extend(set_aside(leg.source.blocks[0], [done], leg.offset if self._knows_offset(leg) else None))

    def _knows_offset(self, leg: _Leg) -> bool:
        return all(job.step.keeps_rows for job in self._jobs[: leg.stage])

    def _through(self, stage: int, empty: BlockList) -> BlockList:
        for job in self._jobs[stage:]:
            empty = _assemble(job, empty, [])
        return empty

    def _ready(self, in_pieces: bool) -> Stream:
        in_order = all(job.step.options.in_order for job in self._jobs)
        for number, block in list(self._underway.items()):
            if block.result is not None and not block.rows_delivered:
                yield block.result
            elif in_pieces and block.is_at_last_step and block.source is not None:
                while done := block.results.get(start := block.rows_delivered):
                    block.rows_delivered += done.rows
                    moved = done._replace(skipped=[each._replace(row=each.row - start) for each in done.skipped])
                    yield _assemble(self._jobs[-1], block.source.slice(start, block.rows_delivered), [moved])
            if block.result is not None:
                del self._underway[number]
                self._delivered += 1
            elif in_order:
                return

    def _explained(self, failed: ItemFailedError) -> BaseException:
        leg, rows = failed.failure.detail or (None, None)
        leg = leg or failed.item
        error = failed.failure.rebuild(self._stages[leg.stage].classes)
        source = leg.source
        if leg.piece.numbered is not None:
            # Only in this process does it know its files.
            source = source.with_blocks([replace(source.blocks[0], origin=self._underway[leg.number].origin)])
        return explained(error, self._jobs[leg.stage].step, source, leg.piece, rows, None, self._knows_offset(leg))
