"""A step on a worker: finds a piece of a block in the cache, or computes and stores it."""

import os
import reprlib
import time
from bisect import bisect_left
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import pyarrow as pa

from oncemap.cache.digest import key_of
from oncemap.cache.inputs import Entry, Input, Variant
from oncemap.cache.leases import Lease
from oncemap.cache.storage.requests import overlapping
from oncemap.cluster.failure import Failure, WorkerError
from oncemap.cluster.losses import MAX_CRASHES
from oncemap.cluster.work import Turn
from oncemap.elements import ELEMENT
from oncemap.notebook import undecoded_values
from oncemap.prefetch import columns_of
from oncemap.reader import Reader
from oncemap.settings import Settings
from oncemap.steps.attempts import Attempted, Attempts, FailedRow
from oncemap.steps.calls import Applied, Context, Transformed
from oncemap.steps.change import Change, Edit, to_edit
from oncemap.steps.function import LoadedFunction, ShippedFunction, UnseenStateError
from oncemap.steps.pace import Pace, bounds_if_too_large
from oncemap.steps.pieces import Done, FailedRows, Outcome, Partial, Piece, Record, Settled, Split
from oncemap.steps.randomness import seeding, shielding
from oncemap.steps.records import Records
from oncemap.steps.spares import Spares
from oncemap.steps.step import Step
from oncemap.steps.time_limit import TimeLimit
from oncemap.values.packing import pickles_allowed
from oncemap.values.types import is_mutable
from oncemap.views import Gather

_SUSPECT_CRASHES = 2  # One may be chance.
_SUSPECT_PARTS = 32


class _Miss(NamedTuple):
    piece: Piece
    key: str
    entry: Entry[Record]
    lease: Lease | None
    reader: Reader | None  # that holds the piece's columns
    read_seconds: float
    marks: list[str] | None

    def release(self) -> None:
        if self.lease is not None:
            self.lease.release()


@dataclass(frozen=True)
class StepJob:
    step: Step
    function: ShippedFunction
    settings: Settings
    waits_on_network: bool
    spares: Spares | None = None
    expects_misses: bool = False  # until a look-up shows otherwise
    name: str = field(default_factory=lambda: os.urandom(8).hex())

    def warm_up(self) -> None:
        self.function.load()

    def start(self) -> "StepWorker":
        return StepWorker(self)


@dataclass
class _Progress:
    """The results for the leading rows of a piece."""

    changes: list[Change] = field(default_factory=list)
    skipped: list[FailedRow] = field(default_factory=list)
    settled: list[Settled] = field(default_factory=list)
    is_settled: bool = True
    rows: int = 0
    rows_out: int = 0

    def add(self, attempted: Attempted) -> None:
        first, rows_out = self.rows - len(self.skipped), sum(change.rows_out for change in attempted.changes)
        if attempted.is_settled and attempted.rows:
            if not self.settled or self.settled[-1].start + self.settled[-1].last - self.settled[-1].first < self.rows:
                self.settled.append(Settled(self.rows, first, first, (self.rows_out, self.rows_out)))
            latest = self.settled[-1]
            latest.last, latest.outputs = first + attempted.rows, (latest.outputs[0], self.rows_out + rows_out)
        self.changes += attempted.changes
        self.is_settled &= attempted.is_settled
        self.rows, self.rows_out = self.rows + attempted.rows, self.rows_out + rows_out


class StepWorker:
    def __init__(self, job: StepJob) -> None:
        self._job, self._step, self._cache = job, job.step, job.settings.cache
        if not job.step.options.keep_in_memory:
            self._cache.check_shared()
        self.waits_on_network = job.waits_on_network
        self._records = Records(job.step, job.settings, job.spares)
        self._is_leased = job.step.reads_records and job.step.writes_records
        self._note_lookup(is_miss=job.expects_misses)
        self._reader = Reader(())  # still holds the latest block, for further pieces of it
        self._latest_key = ""
        self._loaded: LoadedFunction | None = None
        self._run_rows = job.step.options.min_run_rows
        self._failed: FailedRows | None = None

    def describe(self, error: BaseException) -> Failure:
        failed, self._failed = self._failed, None
        return Failure.of(error, self._loaded.sandbox.classes if self._loaded else (), failed)

    def _note_lookup(self, is_miss: bool) -> None:
        """Misses come in runs, and in a bucket each look-up is a round trip."""
        self._records.expects_misses = is_miss and self._is_leased and self._cache.is_remote

    def prepare(self, piece: Piece) -> Outcome | _Miss:
        began, reader, records = time.perf_counter(), Reader((self._cache, *piece.caches)), self._records
        if piece.block_key is None and (
            bounds := bounds_if_too_large(piece.columns.values(), self._step.transform.batch_size)
        ):
            return Outcome(piece.key_by_identity(self._step), None, list(pairwise(bounds)), [], True)
        key = piece.block_key or records.block_key(piece, reader)
        entry, marks, lease = records.entry(key, piece.start, piece.stop), records.marks(piece, key, reader), None
        found = None if records.expects_misses else records.recall(entry)
        if _is_open(found) and self._is_leased:
            lease = self._cache.lease(entry.key, f"{self._job.name}:{piece.offset}")
            if not lease.acquire():
                return Outcome(key, None, [(piece.start, piece.stop)], [], True, marks, is_taken=True)
        miss = _Miss(piece, key, entry, lease, None, 0, marks)
        try:
            # Its holder may have finished just now.
            found = self._salvaged(records.recall(entry) if lease else found, miss)
            if found is None and not piece.block_key:
                columns_of(piece.columns, piece.kinds, reader)
                miss = miss._replace(reader=reader, read_seconds=time.perf_counter() - began)
        except BaseException:
            miss.release()
            raise
        self._note_lookup(is_miss=found is None)
        if found is None:
            return miss
        miss.release()
        if isinstance(found.value, Edit):
            return Outcome(key, Done(found.value), [], found.inputs, True, marks)
        assert isinstance(found.value, Split)
        return Outcome(key, None, list(pairwise(found.value.bounds)), [], True, marks)

    def _salvaged(self, found: Variant[Record] | None, miss: _Miss) -> Variant[Record] | None:
        if found is not None and isinstance(found.value, Partial):
            return self._records.from_partial(found, miss.piece, miss.key, miss.entry) if miss.lease else None
        if found is None and miss.marks and miss.lease:
            return self._records.from_spares(miss.piece, miss.key, miss.marks, miss.entry)
        return found

    def discard(self, prepared: Outcome | _Miss) -> None:
        if isinstance(prepared, _Miss):
            prepared.release()

    def run(self, prepared: Outcome | _Miss, turn: Turn) -> Callable[[], Outcome]:
        if not isinstance(prepared, _Miss):
            return lambda: prepared
        try:
            return self._compute(prepared, turn)
        except BaseException:
            prepared.release()
            raise

    def _compute(self, miss: _Miss, turn: Turn) -> Callable[[], Outcome]:
        piece, size = miss.piece, self._step.transform.batch_size
        self._loaded = self._loaded or self._job.function.load()
        is_gathered = any(isinstance(ref, Gather) for ref in piece.columns.values())
        if miss.reader is not None or miss.key != self._latest_key or is_gathered:
            self._reader, self._latest_key = miss.reader or Reader((self._cache, *piece.caches)), miss.key
        began = time.perf_counter()
        arrays = self._reader.columns(piece.columns, piece.kinds)
        read_seconds = miss.read_seconds + time.perf_counter() - began
        ends = piece.file_ends if size and piece.seams and piece.seams.stop_batches else [piece.weight]
        pace, progress = Pace(ends, read_seconds, turn, size or 1), _Progress()
        if turn.crashes >= _SUSPECT_CRASHES:
            # If it is the making of a model that kills, no row is to blame.
            with self._as_the_function():
                pass
        if turn.crashes >= _SUSPECT_CRASHES and len(parts := pace.even_bounds(_SUSPECT_PARTS)) > 2:
            return partial(self._store, miss, progress, [piece.start + row for row in parts], [])
        if turn.crashes >= MAX_CRASHES:
            error = self._blame(piece, arrays, progress, pace)
        else:
            error = self._call(miss, turn, arrays, progress, pace)
        inputs = self._loaded.sandbox.watcher.take_inputs()
        bounds = [piece.start + row for row in pace.bounds_of_rest()]
        finish = partial(self._store, miss._replace(reader=None), progress, bounds, inputs)
        if error is None:
            return finish
        finish()
        count = min(size or 1, pace.rows_to_end())
        self._failed = FailedRows(bounds[0], bounds[0] + count, _show(arrays, pace.done, count))
        raise error

    def _blame(
        self, piece: Piece, arrays: Mapping[str, pa.ChunkedArray], progress: _Progress, pace: Pace
    ) -> BaseException | None:
        """For one row or batch."""
        timeout = self._step.options.timeout
        error = WorkerError(
            "The worker's process died each time that it came to this: it crashed, ran out of memory"
            + (f", or hung for longer than timeout={timeout:g}." if timeout else " or was killed.")
        )
        if not self._step.options.skips_errors:
            return error
        progress.add(Attempted([], piece.weight, is_settled=False))
        progress.skipped += [FailedRow.of(piece.start + at, error, _show(arrays, at, 1)) for at in range(piece.weight)]
        pace.advance(piece.weight, 0)
        return None

    @contextmanager
    def _as_the_function(self) -> Iterator[LoadedFunction]:
        assert self._loaded is not None
        sandbox, settings = self._loaded.sandbox, self._job.settings
        with (
            sandbox.installed(),
            sandbox.watcher.watching(),
            settings.inside_a_function(),
            pickles_allowed(settings.allow_pickle, sandbox.classes),
        ):
            self._loaded = self._loaded.built()
            yield self._loaded

    def _call(
        self, miss: _Miss, turn: Turn, arrays: Mapping[str, pa.ChunkedArray], progress: _Progress, pace: Pace
    ) -> BaseException | None:
        piece, options, size = miss.piece, self._step.options, self._step.transform.batch_size
        rank = turn.slot if (options.num_proc or 1) > 1 or options.is_pooled else None
        # What a call did to a list in its row would be lost.
        is_plain = not any(map(is_mutable, piece.kinds.values()))
        waiting: dict[int, Any] | None = (
            {} if is_plain and not size and (options.skips_errors or options.max_retries) else None
        )
        indices = piece.indices(self._step)
        # Which rows a loader has put together must not change what each draws.
        draws = miss.key if piece.numbered is None else key_of(self._step.key, piece.numbered.epoch)
        is_cached = options.reuse and not options.keep_in_memory
        may_disturb = is_cached and not turn.is_disposable and self._job.function.uses_libraries
        with (
            shielding(draws, int(indices[0])) if may_disturb else nullcontext(),
            self._as_the_function() as loaded,
            seeding(self._job.function.generators, draws) as seed,
        ):

            def apply(start: int, count: int) -> Applied:
                run = {name: array.slice(start, count) for name, array in arrays.items()}
                context = Context(indices[start : start + count], rank, seed, waiting)
                with self._limited(loaded.call, turn) as function:
                    return self._step.transform.apply(function, run, count, context)

            attempts = Attempts(apply, size, options.max_retries, options.skips_errors)
            pace.begin()
            while attempts.is_at_failure or (waiting and pace.done < piece.weight) or not pace.should_stop():
                # One batch at a time, unless several calls are to run at once.
                count = min(size * max(1, options.min_run_rows // size) if size else self._run_rows, pace.rows_to_end())
                attempted = attempts.run(pace.done, count)
                progress.add(attempted)
                progress.skipped += [
                    FailedRow.of(piece.start + at, error, _show(arrays, at, 1)) for at, error in attempted.skipped
                ]
                if attempted.rows:
                    wanted = pace.advance(attempted.rows, sum(each.nbytes for each in attempted.changes))
                    # The rows after a failure are converted again, so runs stay short where many fail.
                    longest = 8 * (self._run_rows if attempted.rows == count else attempted.rows)
                    self._run_rows = max(options.min_run_rows, min(wanted, longest, options.max_run_rows))
                if changed := loaded.tripwire.changed():
                    raise UnseenStateError(*changed)
                if attempted.error is not None:
                    return attempted.error
        return None

    @contextmanager
    def _limited(self, function: Any, turn: Turn) -> Iterator[Any]:
        if (seconds := self._step.options.timeout) is None:
            yield function
            return
        is_transformed, is_async = isinstance(function, Transformed), getattr(self._step.transform, "is_async", False)
        with TimeLimit(seconds, turn.is_disposable).on(
            function.function if is_transformed else function, is_async
        ) as limited:
            yield Transformed(limited, function.transform) if is_transformed else limited

    def _store(self, miss: _Miss, progress: _Progress, bounds: list[int], inputs: list[Input]) -> Outcome:
        """`bounds` are those of the rows that are not done."""
        start, done = miss.piece.start, None
        try:
            # A record that arrives before its objects is a miss until then.
            with overlapping():
                if progress.rows:
                    done = Done(self._edit_of(miss.piece, progress), progress.skipped, progress.is_settled)
                if done is not None and self._step.writes_records:
                    entry = self._records.entry(miss.key, start, bounds[0]) if len(bounds) > 1 else miss.entry
                    entry.remember(done.edit if done.is_settled else Partial(done.edit, progress.settled), inputs)
            # Last, since it leads other jobs to the pieces, which this lease does not cover.
            if self._step.writes_records and len(parts := sorted({start, *bounds})) > 2:
                miss.entry.remember(Split(parts))
        finally:
            miss.release()
        return Outcome(miss.key, done, list(pairwise(bounds)), inputs, False, miss.marks)

    def _edit_of(self, piece: Piece, progress: _Progress) -> Edit:
        if not progress.changes:
            return Edit(0, 0, is_update=False)
        skipped = [each.row - piece.start for each in progress.skipped]
        seams = {end - bisect_left(skipped, end) for end in piece.file_ends if end < progress.rows} - {
            0,
            progress.rows - len(skipped),
        }
        with pickles_allowed(self._job.settings.allow_pickle):
            return to_edit(progress.changes, None if self._step.options.keep_in_memory else self._cache, sorted(seams))


def _is_open(found: Variant[Record] | None) -> bool:
    return found is None or isinstance(found.value, Partial)


def _show(arrays: Mapping[str, pa.ChunkedArray], start: int, count: int) -> str:
    shortener = reprlib.Repr()
    shortener.maxstring, shortener.maxother, shortener.maxdict, shortener.maxlist = 80, 40, 8, 3
    values = {name: undecoded_values(array.slice(start, min(count, 4))) for name, array in arrays.items()}
    shown = values if count > 1 else {name: found[0] for name, found in values.items()}
    return shortener.repr(shown.get(ELEMENT, shown))
