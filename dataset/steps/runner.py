"""A step on a whole dataset: one look at its manifest, or else its blocks on an executor."""

import time
from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from itertools import accumulate, chain, filterfalse

from oncemap.blocks import BlockList
from oncemap.cache.digest import key_of
from oncemap.cache.fingerprint import Part
from oncemap.cache.inputs import HASH_SEED, Input, observe
from oncemap.cache.pages import Paged
from oncemap.cache.storage.requests import overlapping
from oncemap.cache.store import held_in_tier
from oncemap.cluster.progress import Progress
from oncemap.cluster.scheduler import ItemFailedError, Scheduler
from oncemap.cluster.work import Placement, Resources
from oncemap.frames import warn
from oncemap.plan.node import Made
from oncemap.settings import Settings
from oncemap.stats import StepStats
from oncemap.steps.change import Edit
from oncemap.steps.failures import explained
from oncemap.steps.forerunners import Forerunners, forget_forerunners
from oncemap.steps.function import StudiedFunction
from oncemap.steps.history import TYPE_OF, History, Run
from oncemap.steps.ledger import Ledger
from oncemap.steps.manifest import (
    Manifest,
    Results,
    Unsettled,
    edits_of,
    has_its_pages,
    made_from,
    manifest_at,
    manifest_of,
)
from oncemap.steps.pieces import Done, Piece
from oncemap.steps.spares import SpareRecord
from oncemap.steps.step import RunOptions, Step
from oncemap.steps.view_check import ViewCheck
from oncemap.steps.worker import StepJob

_MAX_SHOWN_TYPE = 40
_MAX_INHERITED_INPUTS = 64


def placement_of(steps: Sequence[Step], functions: Sequence[StudiedFunction], settings: Settings) -> Placement:
    options = [step.options for step in steps]
    resources = Resources(
        *(max(filter(None, each), default=None) for each in zip(*(o.resources for o in options), strict=True))
    )
    # Only another process can be given resources, or be ended if it hangs.
    needs_ray = any(resources) or any(each.timeout or (each.is_pooled and (each.num_proc or 1) > 1) for each in options)
    return Placement(
        "inline" if steps[0].is_whole else "ray" if needs_ray and settings.executor == "auto" else settings.executor,
        settings.address,
        min((each.num_proc for each in options if each.num_proc), default=None),
        set().union(*(each.words for each in functions)),
        steps[-1].name,
        resources,
        any(each.is_pooled for each in options),
        find_copies=held_in_tier if settings.cache.is_remote else None,
    )


def run_step(
    step: Step,
    function: StudiedFunction,
    source: BlockList,
    settings: Settings,
    parents: Sequence[str],
    repairing: bool,
) -> Made:
    began, count = time.perf_counter(), len(source.blocks)
    manifest = manifest_of(step, source, settings)
    ledger = Ledger(None if step.options.keep_in_memory else settings.cache, manifest.key, step.name, parents)
    stats = StepStats(step.name, 0, count, count, 0, 0, 0, None, "", function.fingerprint)
    is_trusted = step.options.reuse and not repairing
    is_whole = partial(has_its_pages, settings.cache)
    found = manifest.recall(is_whole) if is_trusted else None
    if found is None and is_trusted and step.guards_state and (function.has_mutables or step.options.is_pooled):
        # An earlier run may have found out that the function carries state.
        sequential = manifest_of(replace(step, is_sequential=True, options=RunOptions()), source, settings)
        found = sequential.recall(is_whole)
        ledger.key = sequential.key if found else ledger.key
    unsettled: Unsettled = {}
    with ExitStack() as stack:
        if found is None and count:
            stack.enter_context(ledger.running())
            if step.is_sequential and is_trusted and not step.options.keep_in_memory:
                # It cannot be shared block by block.
                stack.enter_context(settings.cache.turn_at(manifest.key))
                found = manifest.recall(is_whole)
        edits: Manifest = found.value if found else []
        if found is None and count:
            run = _Run(step, function, source, settings, ledger, repairing)
            stats = run.compute(manifest.changed_inputs(), stats)
            edits, unsettled = run.results.manifest(), run.results.unsettled
            if not step.options.keep_in_memory and ledger.is_settled:
                with overlapping():
                    manifest.remember(edits, run.inputs)
                    run.forerunners.add(manifest.key)
            elif not (step.options.keep_in_memory or step.options.reuse):
                manifest.forget()
    made = made_from(step, source, edits, unsettled, settings, stats)
    assert made.stats is not None
    stats = replace(made.stats, seconds=time.perf_counter() - began)
    ledger.finish(stats, () if ledger.is_settled else made.objects)
    if stats.rows_skipped:
        first = next(row for done in unsettled[min(unsettled)] for row in done.skipped)
        warn(
            f"{step.name} skipped {stats.rows_skipped:,} of {source.num_rows:,} rows; see ds.errors. "
            f"The first: {first.error}"
        )
    return made._replace(stats=stats, key=ledger.key)


class _Run:
    def __init__(
        self,
        step: Step,
        function: StudiedFunction,
        source: BlockList,
        settings: Settings,
        ledger: Ledger,
        repairing: bool,
    ) -> None:
        self._step, self._function, self._source, self._settings = step, function, source, settings
        self._ledger, self._repairing = ledger, repairing
        self.results = Results(source, None if step.options.keep_in_memory else settings.cache)
        self.inputs: dict[Input, None] = {observe("variable", HASH_SEED): None} if step.follows_hash_seed else {}
        self._rows_inherited = 0  # that the progress bar has yet to show
        count = len(source.blocks) if step.writes_records else 0
        self.forerunners = Forerunners(settings.cache, step.key, count, self._open_forerunner)

    def compute(self, changed_inputs: Sequence[Input], stats: StepStats) -> StepStats:
        step, source, settings = self._step, self._source, self._settings
        shipped, classes = self._function.ship(step.guards_state)
        reason, expects_misses = "", False
        if not step.options.keep_in_memory:
            with overlapping():
                if not step.options.reuse:
                    forget_forerunners(settings.cache, step.key)
                elif not self._repairing:
                    settings.cache.soon(self.forerunners.load)
                history = self._history()
            # What no forerunner has is new, unless this very run has begun before.
            expects_misses = not history.knows_run and (bool(self.forerunners.known) or not history.knows_function)
            reason = (
                history.reason(changed_inputs, step.function_name == "<lambda>")
                if step.options.reuse
                else "load_from_cache_file=False"
            )
        # The blocks that are inherited are accepted as the scheduler draws the others.
        pieces = filterfalse(self._inherit, Piece.of_each(step, source))
        if (first := next(pieces, None)) is None:
            return stats
        record = SpareRecord(settings.cache, step.key) if step.has_use_for_spares and source.has_seams else None
        is_distant = source.is_remote or settings.cache.is_remote
        job = StepJob(step, shipped, settings, is_distant, record.spares if record else None, expects_misses)
        placement = placement_of([step], [self._function], settings)
        scheduler = self._ledger.scheduler = Scheduler(
            job, chain([first], pieces), source.num_rows, placement, step.is_sequential
        )
        check_view = ViewCheck(step.name, placement)
        progress = Progress(step.options.desc or step.name, source.num_rows, " rows", settings.progress)
        try:
            with closing(progress), closing(scheduler.results(progress.advance)) as results:
                for piece, outcome in results:
                    progress.advance(self._rows_inherited, reused=True)
                    self._rows_inherited = 0
                    rest = [piece.part(*bounds, outcome.block_key) for bounds in outcome.rest]
                    scheduler.add_later(rest[0]) if outcome.is_taken else scheduler.add_first(rest)
                    if record is not None:
                        record.note(piece, outcome)
                    if outcome.done is not None:
                        check_view(outcome.inputs)
                        if reason and not outcome.is_reused and not self._ledger.computed_blocks:
                            progress.say(f"{step.name}: recomputing, {reason}")
                        self._accept(piece, outcome.done, outcome.is_reused)
                        self.inputs |= dict.fromkeys(outcome.inputs)
                        progress.advance(outcome.done.rows, outcome.is_reused)
        except ItemFailedError as failed:
            kept = self._describe_kept() if step.writes_records else None
            error = explained(failed.failure.rebuild(classes), step, source, failed.item, failed.failure.detail, kept)
        else:
            if record is not None:
                record.save()
            return replace(self._ledger.counted(stats), reason=reason)
        raise error

    def _open_forerunner(self, key: str) -> list[list[Edit]] | Paged[list[Edit]] | None:
        found = manifest_at(self._settings.cache, key).recall(partial(has_its_pages, self._settings.cache))
        # It does not say which block read what, so the files of blocks that are gone would pile up.
        if found is None or len(found.inputs) > _MAX_INHERITED_INPUTS:
            return None
        self.inputs |= dict.fromkeys(found.inputs)
        return edits_of(found.value, self._settings.cache)

    def _inherit(self, piece: Piece) -> bool:
        """Whether a forerunner has its result, which is then accepted."""
        if not self.forerunners.are_of_use:
            return False
        mark = key_of(piece.key_by_identity(self._step), piece.stop, piece.seams)
        # A group's look-up also keeps its files among the spares.
        if (edits := self.forerunners.result_of_next(mark, is_wanted=not piece.seams)) is None:
            return False
        for start, edit in zip(accumulate((edit.rows_in for edit in edits), initial=0), edits, strict=False):
            self._accept(replace(piece, start=start), Done(edit), is_reused=True)
        self._rows_inherited += piece.weight
        return True

    def _history(self) -> History:
        step, source = self._step, self._source
        parameters = {name: Part.of(name, key_of(value), value) for name, value in step.parameters.items()}
        columns = {name: source.column_identity(name) for name in step.columns_read(source)}
        for column in columns:
            kind = str(source.kinds[column])
            parameters[f"{TYPE_OF}{column!r}"] = Part(key_of(kind), kind if len(kind) < _MAX_SHOWN_TYPE else None)
        # Lambdas all have one name, so they are told apart by what they read.
        name = (step.name, sorted(columns) if step.function_name == "<lambda>" else None)
        return History(self._settings.cache, name, Run.of(self._function.parts | parameters, columns, source.files))

    def _accept(self, piece: Piece, done: Done, is_reused: bool) -> None:
        self._step.assembly.check(self._source.schema, done.edit)
        self.results.add(piece, done)
        self._ledger.count(piece.block, done, is_reused)

    def _describe_kept(self) -> str:
        finished, count = self.results.blocks_finished, len(self._source.blocks)
        return f"{finished:,} of {count:,} blocks are finished. All finished rows are cached."
