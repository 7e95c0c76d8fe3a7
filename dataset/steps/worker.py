"""A step on a worker: finds a piece of a block in the cache, or computes and stores it."""

import reprlib
import time
from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, NamedTuple, Protocol

import pyarrow as pa
from msgspec import Struct

from oncemap.cache.digest import key_of
from oncemap.cache.inputs import Entry, Input
from oncemap.cache.store import Cache
from oncemap.cluster.failure import Failure
from oncemap.cluster.work import Turn
from oncemap.reader import Reader
from oncemap.refs import Ref, Stored, digest_column
from oncemap.steps.calls import Applied, Context
from oncemap.steps.change import Change, Edit, to_edit
from oncemap.steps.function import LoadedFunction, ShippedFunction, UnseenStateError
from oncemap.steps.randomness import seeding
from oncemap.values.convert import to_values
from oncemap.values.types import pack_type

_MAX_PIECE_BYTES = 64 << 20  # of results in memory, and so of one cache object
_MAX_RUN_BYTES = 8 << 20  # of results as Python values
_RUN_SECONDS = 0.05  # between looks at the clock
_MIN_SHARED_SECONDS = 0.1  # A shorter piece is not worth a task.
_PIECE_SECONDS = 5.0
_MAX_PIECES = 4096


class Transform(Protocol):
    @property
    def batch_size(self) -> int | None: ...

    def apply(self, function: Any, arrays: Mapping[str, pa.ChunkedArray], count: int, context: Context) -> Applied: ...


@dataclass(frozen=True, slots=True)
class Piece:
    """Rows `start` to `stop` of a block."""

    block: int
    offset: int  # of the block in the step's input
    start: int
    stop: int
    columns: Mapping[str, Ref]  # these rows of the columns that the function reads
    block_key: str | None = None  # known once a worker has looked at the whole block

    @property
    def weight(self) -> int:
        return self.stop - self.start

    def part(self, start: int, stop: int, block_key: str) -> "Piece":
        columns = {name: ref.slice(start - self.start, stop - self.start) for name, ref in self.columns.items()}
        return replace(self, start=start, stop=stop, columns=columns, block_key=block_key)


class Split(Struct, tag=1):
    """In the place of a piece's result: the bounds of smaller pieces, each with a record of its own."""

    bounds: list[int]


class Outcome(NamedTuple):
    block_key: str
    edit: Edit | None  # for the piece's leading rows
    rest: list[tuple[int, int]]
    inputs: list[Input]
    is_reused: bool


class FailedRows(NamedTuple):
    start: int  # in the block
    stop: int
    shown: str


@dataclass(frozen=True)
class StepJob:
    key: str
    transform: Transform
    function: ShippedFunction
    kinds: Mapping[str, pa.DataType]  # of the columns that the function reads
    caches: tuple[Cache, ...]  # Results go to the first.
    is_positional: bool
    reads_records: bool
    writes_records: bool
    keeps_in_memory: bool
    has_ranks: bool
    max_run_rows: int
    min_run_rows: int

    def start(self) -> "StepWorker":
        return StepWorker(self)


class StepWorker:
    def __init__(self, job: StepJob) -> None:
        self._job, self._cache = job, job.caches[0]
        if not job.keeps_in_memory:
            self._cache.check_shared()
        self._reader = Reader(job.caches)
        self._packed_kinds = {name: pack_type(kind) for name, kind in job.kinds.items()}
        self._loaded: LoadedFunction | None = None
        self._run_rows = job.min_run_rows
        self._failed: FailedRows | None = None

    def describe(self, error: BaseException) -> Failure:
        failed, self._failed = self._failed, None
        return Failure.of(error, self._loaded.sandbox.classes if self._loaded else (), failed)

    def run(self, piece: Piece, turn: Turn) -> Outcome:
        key = piece.block_key or self._block_key(piece)
        entry = self._entry(key, piece.start, piece.stop)
        found = entry.recall(self._is_whole) if self._job.reads_records else None
        if found is None:
            return self._compute(piece, key, entry, turn)
        if isinstance(found.value, Split):
            return Outcome(key, None, list(pairwise(found.value.bounds)), [], True)
        return Outcome(key, found.value, [], found.inputs, True)

    def _entry(self, block_key: str, start: int, stop: int) -> Entry[Edit | Split]:
        return Entry(self._cache, "blocks", key_of(block_key, start, stop), Edit | Split)

    def _is_whole(self, record: Edit | Split) -> bool:
        return isinstance(record, Split) or all(self._cache.has_object(made.digest) for made in record.objects())

    def _block_key(self, piece: Piece) -> str:
        job = self._job
        digests = {
            name: ref.object.digest
            for name, ref in piece.columns.items()
            if isinstance(ref, Stored) and ref.object.packed_type == self._packed_kinds[name]
        }
        if unknown := {name: ref for name, ref in piece.columns.items() if name not in digests}:
            digests |= zip(unknown, self._content_digests(unknown), strict=True)
        columns = [(name, digests[name]) for name in piece.columns]
        return key_of(job.key, columns, piece.stop, piece.offset if job.is_positional else None)

    def _content_digests(self, refs: Mapping[str, Ref]) -> list[str]:
        """Digests of values, so that a copied or rewritten source is known. A record spares the next read."""
        key = key_of([(ref.identity, self._packed_kinds[name]) for name, ref in refs.items()])
        digests = self._cache.get_record("sources", key, list[str])
        if digests is None:
            digests = list(map(digest_column, self._reader.columns(refs, self._job.kinds).values()))
            if self._job.writes_records:
                self._cache.put_record("sources", key, digests)
        return digests

    def _compute(self, piece: Piece, key: str, entry: Entry[Edit | Split], turn: Turn) -> Outcome:
        job = self._job
        function, sandbox, tripwire = self._loaded = self._loaded or job.function.load()
        began = time.perf_counter()
        arrays = self._reader.columns(piece.columns, job.kinds)
        pace = _Pace(piece.weight, time.perf_counter() - began, turn, job.transform.batch_size or 1)
        changes: list[Change] = []
        error = None
        with sandbox.watcher.watching(), seeding(job.function.generators, key) as seed:
            while error is None and not pace.should_stop():
                count = min(job.transform.batch_size or self._run_rows, piece.weight - pace.done)
                run = {name: array.slice(pace.done, count) for name, array in arrays.items()}
                context = Context(piece.offset + piece.start + pace.done, turn.slot if job.has_ranks else None, seed)
                change, error = job.transform.apply(function, run, count, context)
                if change is not None:
                    changes.append(change)
                    wanted = pace.advance(change.rows_in, change.nbytes)
                    self._run_rows = max(job.min_run_rows, min(wanted, 8 * self._run_rows, job.max_run_rows))
                if changed := tripwire.changed():
                    raise UnseenStateError(*changed)
        inputs = sandbox.watcher.take_inputs()
        bounds = [piece.start + row for row in pace.bounds_of_rest()]
        edit = to_edit(changes, None if job.keeps_in_memory else self._cache) if changes else None
        if edit is not None and job.writes_records:
            if len(bounds) > 1:
                self._entry(key, piece.start, bounds[0]).remember(edit, inputs)
                entry.remember(Split([piece.start, *bounds]))
            else:
                entry.remember(edit, inputs)
        if error is not None:
            count = min(job.transform.batch_size or 1, piece.weight - pace.done)
            self._failed = FailedRows(bounds[0], bounds[0] + count, _show(arrays, pace.done, count))
            raise error
        return Outcome(key, edit, list(pairwise(bounds)), inputs, False)


class _Pace:
    """Decides when to stop a piece and hand back its rest, and how to cut that. Cuts fall between batches."""

    def __init__(self, num_rows: int, read_seconds: float, turn: Turn, unit: int) -> None:
        self.done = 0
        self._num_rows, self._turn, self._unit = num_rows, turn, unit
        # Whoever takes over a part has to read the block too.
        self._worth_sharing = _MIN_SHARED_SECONDS + read_seconds
        self._bytes = 0
        self._began = self._last = time.perf_counter()
        self._seconds_per_row = 0.0

    def advance(self, rows: int, nbytes: int) -> int:
        """Returns how many rows the next run should have."""
        now = time.perf_counter()
        seconds, self._last = now - self._last, now
        self.done += rows
        self._bytes += nbytes
        # The first call often loads a model or imports a library, so the latest run may be the better guide.
        self._seconds_per_row = min(seconds / rows, (now - self._began) / self.done)
        return int(rows * min(_RUN_SECONDS / (seconds or 1e-9), _MAX_RUN_BYTES / (nbytes or 1)))

    def should_stop(self) -> bool:
        if self.done == self._num_rows or self._bytes >= _MAX_PIECE_BYTES:
            return True
        is_due = self._last - self._began > self._turn.share_after
        return is_due and self._seconds_left() > 2 * self._worth_sharing

    def _seconds_left(self) -> float:
        return (self._num_rows - self.done) * self._seconds_per_row

    def bounds_of_rest(self) -> list[int]:
        """From the first row that is not done to the last."""
        rest = self._num_rows - self.done
        if not rest or not self.done:
            return sorted({self.done, self._num_rows})
        workers, seconds = self._turn.workers, self._seconds_left()
        count = max(
            1,
            min(workers, int(seconds / self._worth_sharing)),
            workers * int(seconds / _PIECE_SECONDS / workers),
            int(self._bytes / self.done * rest / _MAX_PIECE_BYTES * 1.25),
        )
        units = -(-rest // self._unit)
        count = min(count, units, _MAX_PIECES)
        return [self.done + units * part // count * self._unit for part in range(count)] + [self._num_rows]


def _show(arrays: Mapping[str, pa.ChunkedArray], start: int, count: int) -> str:
    shortener = reprlib.Repr()
    shortener.maxstring, shortener.maxdict, shortener.maxlist = 80, 8, 3
    values = {name: to_values(array.slice(start, min(count, 4))) for name, array in arrays.items()}
    return shortener.repr(values if count > 1 else {name: found[0] for name, found in values.items()})
