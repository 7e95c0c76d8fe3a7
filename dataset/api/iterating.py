"""Going through a dataset's rows in order, by themselves or in batches."""

from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

from oncemap.api.core import at_least
from oncemap.api.formatting import ChoosingFormat
from oncemap.cache.store import MissingObjectError
from oncemap.elements import ELEMENT
from oncemap.formats import Format
from oncemap.frames import hide_own_frames
from oncemap.plan.batching import in_whole_batches
from oncemap.plan.node import Op, require_same_rows
from oncemap.plan.reshape import Reshape
from oncemap.plan.sequences import strided
from oncemap.prefetch import MAX_DEPTH, Needs, prefetched
from oncemap.pytorch import as_stream_class, set_shared, stream_worker
from oncemap.reader import SHARED_READER_BYTES, Reader
from oncemap.rows import Columns, Rows
from oncemap.settings import with_pickle_setting

_ROWS_AT_ONCE = 2000  # as Python values
_ITERATION_BYTES = 64 << 20


class _Stretch(NamedTuple):
    """A block of a stream's part, from row `start` of that part on."""

    rows: Rows
    block: int
    start: int
    names: Sequence[str]
    format: Format

    def needs(self) -> Needs:
        return self.rows.needs(self.names, self.rows.content.blocks[self.block])


def _blocks_to_look_ahead(user_code: Sequence[Op]) -> int:
    """To look at a lazy step's next block is to wait for it, and a filter may never give one."""
    return int(all(op.on_picked_rows() for op in user_code)) if user_code else MAX_DEPTH


class Iterating(ChoosingFormat):
    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """For `isinstance`: torch may be imported at any time, and takes only its own class for a stream."""
        return as_stream_class(type(self)) if self._traits.is_lazy else type(self)

    def __iter__(self) -> Iterator[Any]:
        """The workers of a DataLoader divide a lazy dataset's rows among themselves."""
        worker, workers = stream_worker() if self._traits.is_lazy and not self._settings.is_nested else (0, 1)
        if self._traits.is_lazy:
            # In a persistent worker, another process may have set it.
            self._node = self._node_at_epoch_0.at_epoch(int(self._epoch), keeps_eager=True)
        own = self._then(Reshape(partial(strided, worker, workers))) if workers > 1 else self
        for rows in own._row_lists():
            yield from rows

    def set_epoch(self, epoch: int) -> None:
        """A lazy dataset shuffles and draws as in that epoch of a `repeat`, from now on. Trainer calls it."""
        at_least(0, epoch=epoch)
        if self._traits.is_lazy:
            self._node = self._node_at_epoch_0.at_epoch(int(epoch), keeps_eager=True)
            self._epoch = set_shared(self._epoch, int(epoch))

    def _row_lists(self) -> Iterator[list[Any]]:
        return self._in_windows(None, None, Format.row_lists)

    def as_numpy_iterator(self) -> Iterator[Any]:
        """`iter(ds)`, under tf.data's name."""
        return iter(self)

    def iter(self, batch_size: int, drop_last_batch: bool = False) -> Iterator[Any]:
        """Batches, in the dataset's format."""
        at_least(1, batch_size=batch_size)
        if self._is_one_block and not drop_last_batch:
            return self._in_windows(None, batch_size, Format.batches)
        whole = self._then(Reshape(partial(in_whole_batches, batch_size, drop_last_batch)), is_lazy=True)
        return whole._in_windows(None, batch_size, Format.batches)

    @property
    def _is_one_block(self) -> bool:
        return self._node.is_eager and len(self._content.blocks) == 1

    def _in_windows(
        self,
        names: Sequence[str] | None,
        size: int | None,
        present: Callable[[Format, Columns, Sequence[int]], Iterator[Any]],
    ) -> Iterator[Any]:
        """Each `size` rows of each block, or by default as many as are quick to convert."""
        done, tried = 0, set()
        following = with_pickle_setting(next)
        # A dataset that fits is worth keeping decoded for the next pass. A larger one would only push others out.
        eager = next((node for node in (self._node, *self._node.parents) if node.is_eager), None)
        is_small = eager is not None and eager.content.nbytes < SHARED_READER_BYTES // 2
        while True:
            try:
                for chosen, columns, bounds in self._windows_from(done, names, size, is_small):
                    presented = present(chosen, columns, bounds)
                    for _ in bounds[1:]:
                        yield following(presented)
                    done += bounds[-1]
                return
            except MissingObjectError as error:
                if error.digest in tried:
                    raise
                tried.add(error.digest)
                self._repair_under(done, error.digest)
            except Exception as error:
                hide_own_frames(error)
                raise

    def _windows_from(
        self, first: int, names: Sequence[str] | None, size: int | None, is_small: bool
    ) -> Iterator[tuple[Format, Columns, Sequence[int]]]:
        # One reader serves all parts, since a block whose end was moved to that of a batch is in two.
        own = None if is_small else Reader((), _ITERATION_BYTES)
        stretches = self._stretches_from(first, names, own)
        depth = 0 if self._is_one_block else _blocks_to_look_ahead(self._node.user_code())
        for each in prefetched(stretches, _Stretch.needs, depth, may_end_early=True) if depth else stretches:
            rows, start, stop = each.rows, each.start, each.rows.content.offsets[each.block + 1]
            while start < stop:
                end = rows.window_end(each.names, start, size or 1)
                bounds = [*range(0, end - start, size or _ROWS_AT_ONCE), end - start]
                yield each.format, rows.span(each.names, start, end), bounds
                start = end

    def _stretches_from(self, first: int, names: Sequence[str] | None, reader: Reader | None) -> Iterator[_Stretch]:
        for part in self._node.stream(in_pieces=True):
            start, first = first, max(first - part.num_rows, 0)
            if start < part.num_rows:
                part.require(names or (), "Cannot index")
                chosen, rows = self._format_for(part.schema), Rows(part, reader)
                shown = names or ([ELEMENT] if ELEMENT in part.kinds else chosen.shown(part.schema.names))
                for at in range(bisect_right(part.offsets, start) - 1, len(part.blocks)):
                    yield _Stretch(rows, at, max(start, part.offsets[at]), shown, chosen)

    def _repair_under(self, rows_done: int, digest: str) -> None:
        before = self._content if self._node.is_eager else None
        self._node.repair(digest)
        if rows_done and before is not None:
            require_same_rows(before, self._content)
