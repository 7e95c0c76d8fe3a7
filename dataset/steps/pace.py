"""How much of a block a worker does at a time."""

import time
from bisect import bisect_right
from collections.abc import Collection, Sequence

from oncemap.cluster.work import Turn
from oncemap.refs import Ref
from oncemap.views import Gather

_MAX_PIECE_BYTES = 64 << 20  # of results in memory, and so of one cache object
_MAX_RUN_BYTES = 8 << 20  # of results as Python values
_RUN_SECONDS = 0.05  # between looks at the clock
_MIN_SHARED_SECONDS = 0.1  # A shorter piece is not worth a task.
_PIECE_SECONDS = 5.0
_MAX_PIECES = 4096


def bounds_if_too_large(columns: Collection[Ref], batch_size: int | None) -> list[int] | None:
    """Of the pieces in which to take a block whose rows have to be copied together from all over a dataset."""
    gathered = [ref for ref in columns if isinstance(ref, Gather)]
    nbytes = sum(ref.nbytes for ref in gathered)
    if nbytes <= 4 * _MAX_PIECE_BYTES:
        return None
    num_rows, unit = gathered[0].num_rows, batch_size or 1
    step = max(1, num_rows * _MAX_PIECE_BYTES // nbytes // unit) * unit
    return [*range(0, num_rows, step), num_rows] if step < num_rows else None


class Pace:
    """Decides when to stop a piece and hand back its rest, and how to cut that. Cuts fall between batches."""

    def __init__(self, ends: Sequence[int], read_seconds: float, turn: Turn, unit: int) -> None:
        """Batches stop at each of `ends`, of which the last is the number of rows."""
        self.done = 0
        self._ends, self._num_rows, self._turn, self._unit = ends, ends[-1], turn, unit
        # Whoever takes over a part has to read the block too.
        self._worth_sharing = _MIN_SHARED_SECONDS + read_seconds
        self._bytes = 0
        self._began = self._last = time.perf_counter()
        self._seconds_per_row = 0.0

    def begin(self) -> None:
        self._began = self._last = time.perf_counter()

    def advance(self, rows: int, nbytes: int) -> int:
        """Returns how many rows the next run should have."""
        now = time.perf_counter()
        seconds, self._last = now - self._last, now
        self.done += rows
        self._bytes += nbytes
        # The first call often loads a model or imports a library, so the latest run may be the better guide.
        self._seconds_per_row = min(seconds / rows, (now - self._began) / self.done)
        return int(rows * min(_RUN_SECONDS / (seconds or 1e-9), _MAX_RUN_BYTES / (nbytes or 1)))

    def rows_to_end(self) -> int:
        return self._ends[bisect_right(self._ends, self.done)] - self.done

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
        takers, seconds = self._turn.takers, self._seconds_left()
        count = max(
            1,
            min(takers, int(seconds / self._worth_sharing)),
            min(self._turn.workers, int(seconds / max(self._turn.part_seconds, self._worth_sharing))),
            takers * int(seconds / _PIECE_SECONDS / takers),
            int(self._bytes / self.done * rest / _MAX_PIECE_BYTES * 1.25),
        )
        return self.even_bounds(min(count, _MAX_PIECES))

    def even_bounds(self, count: int) -> list[int]:
        """Of up to so many parts of the rows that are not done."""
        rest = self._num_rows - self.done
        cuts = (self._batch_start(self.done + rest * part // count) for part in range(count))
        # The last batch may be too short for a cut to fall into it.
        return sorted({*cuts, self._num_rows, *[self._batch_start(self._num_rows - 1)] * (count * self._unit > rest)})

    def _batch_start(self, row: int) -> int:
        at = bisect_right(self._ends, row)
        return row - (row - (self._ends[at - 1] if at else 0)) % self._unit
