"""The loader that `Dataset.loader` returns."""

import time
from collections import deque
from collections.abc import Generator, Iterator, Mapping
from contextlib import closing
from numbers import Integral
from typing import Any

import msgspec

from oncemap.cluster.machine import usable_memory
from oncemap.frames import hide_own_frames, warn
from oncemap.loading.batches import Batcher
from oncemap.loading.feed import Feed, Request
from oncemap.loading.lengths import LengthGroups
from oncemap.loading.order import STRANDS_PER_LANE
from oncemap.loading.schedule import Place, Portion, Schedule
from oncemap.loading.state import VERSION, Data, Ordering, State, Witness, check_order, parse_state
from oncemap.pytorch import first_ranks_value
from oncemap.reader import MAX_UNCOPIED_BYTES
from oncemap.rows import read_columns
from oncemap.settings import with_pickle_setting

_PORTION_BYTES = 8 << 20
_PORTION_SECONDS = 0.25
_MAX_PORTION_ROWS = 32_768
_MIN_READ_ROWS, _MIN_READ_BYTES = 2048, 2 << 20  # A read costs a little for each open block.


class _Appetite:
    """How many rows to ask for at a time: what the loop takes in a moment, as far as that fits in memory."""

    def __init__(self, feed: Feed, epoch: int) -> None:
        contents = [each.source.content for each in feed.sources(epoch)]
        self._stored_row_bytes = max(content.nbytes // max(content.num_rows, 1) for content in contents) + 1
        self._least = 1 if feed.has_steps else min(_MIN_READ_ROWS, _MIN_READ_BYTES // self._stored_row_bytes)
        self.rows = self._least
        self._recent_rows = self._recent_seconds = 0.0
        self._last = time.perf_counter()

    def note(self, rows: int, nbytes: int) -> None:
        now = time.perf_counter()
        self._recent_rows = self._recent_rows * 0.7 + rows
        self._recent_seconds, self._last = self._recent_seconds * 0.7 + now - self._last, now
        in_time = int(self._recent_rows / self._recent_seconds * _PORTION_SECONDS)
        in_memory = _PORTION_BYTES // max(self._stored_row_bytes, nbytes // rows)
        self.rows = max(self._least, min(8 * rows, in_time, in_memory, _MAX_PORTION_ROWS))


class Loader:
    """One rank's batches. Each iteration begins at the first epoch, or at a loaded state until one has ended."""

    def __init__(
        self, schedule: Schedule, batcher: Batcher, ordering: Ordering, num_epochs: int | None, name: str | None
    ) -> None:
        """By `name`, the other ranks of `torch.distributed` know theirs."""
        self._schedule, self._feed, self._batcher = schedule, schedule.feed, batcher
        self._ordering, self._num_epochs = ordering, num_epochs
        self._first_epoch, self._place, self._unchecked_name = 0, Place(0, 0), name
        self._loaded: Place | None = None
        self._group_rows = schedule.global_size
        self._data: Data | None = None

    @property
    def epoch(self) -> int:
        """That of the latest batch, or of the state that was loaded."""
        return self._place.epoch

    def set_epoch(self, epoch: int) -> None:
        """For a loop over epochs of your own: the next iteration begins at this one, or at a state loaded for it."""
        if not isinstance(epoch, Integral) or epoch < 0:
            raise ValueError(f"epoch must be a whole number from 0, got {epoch!r}.")
        if self._loaded is None or self._loaded.epoch != epoch:
            self._first_epoch, self._place, self._loaded = int(epoch), Place(int(epoch), 0), None

    def state_dict(self) -> dict[str, Any]:
        """Where the loop is, as JSON values. It is the same on all ranks, and counts only batches that were taken."""
        witness = self._data_of(self.epoch).witness()
        state = State(VERSION, *self._place, self._first_epoch, self._group_rows, self._ordering, witness)
        return dict(msgspec.to_builtins(state))

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True) -> None:
        """Goes on from a state, with any world size and batch size. Raises ValueError if it is of other data.

        Args:
            strict: False accepts other values, as long as the blocks have the same numbers of rows.
        """
        state = parse_state(state_dict)
        check_order(state.order, self._ordering)
        self._data_of(state.epoch).check(state.data, strict)
        self._first_epoch, self._group_rows = state.first_epoch, state.group_rows
        self._place = self._loaded = Place(state.epoch, state.position)

    def _data_of(self, epoch: int) -> Data:
        if self._data is None or not self._data.is_that_of(self._feed, epoch):
            self._data = Data(self._feed, epoch)
        return self._data

    def __len__(self) -> int:
        """The steps of all epochs, wherever the loop is."""
        first, epochs = self._first_epoch, self._num_epochs
        if epochs is None or (steps := self._schedule.steps_in(first)) is None:
            raise TypeError("This loader is endless, so it has no length.")
        if self._feed.has_one_length:
            return steps * epochs
        return sum(self._schedule.steps_in(epoch) or 0 for epoch in range(first, first + epochs))

    def __reduce__(self) -> Any:
        raise TypeError("A loader cannot be pickled. Send the dataset and the state, and make the loader there.")

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Iterator[Any]:
        try:
            while True:
                self._place = start = self._loaded or Place(self._first_epoch, 0)
                if name := self._unchecked_name:
                    self._check_other_ranks(name)
                    self._unchecked_name = None
                if self._ordering.shuffle:
                    self._check_memory()
                with closing(self._steps(start)) as steps:
                    for batch, self._place in steps:
                        yield batch
                        # A state that is loaded within the loop takes effect at the next batch.
                        if self._loaded is not None and self._loaded is not start:
                            break
                    else:
                        self._loaded = None
                        return
        except Exception as error:
            hide_own_frames(error)
            raise

    def _check_other_ranks(self, name: str) -> None:
        own = self._ordering, self._data_of(self.epoch).witness()
        ordering, witness = msgspec.json.decode(
            first_ranks_value(name, msgspec.json.encode(own)), type=tuple[Ordering, Witness]
        )
        try:
            check_order(ordering, self._ordering)
            self._data_of(self.epoch).check(witness, strict=True)
        except ValueError:
            raise ValueError(
                f"Another rank's loader has {'other data' if ordering == self._ordering else 'another seed or order'}, "
                "so rows would be lost and repeated. All ranks need the same seeds, for the loader and for each "
                "shuffle, split and random step before it. If each has its own part already, pass world_size=1."
            ) from None

    def _check_memory(self) -> None:
        """The order is the same on every machine, so it cannot be fitted to this one."""
        limit = self._ordering.shuffle_blocks
        contents = [each.source.content for each in self._feed.sources(self.epoch)]
        counts = [min(limit, len(each.blocks)) for each in contents]
        nbytes = sum(
            each.nbytes * count // len(each.blocks) for each, count in zip(contents, counts, strict=True) if count
        )
        nbytes //= self._schedule.world_size
        if nbytes > MAX_UNCOPIED_BYTES and nbytes > (memory := usable_memory()):
            fitting = max(STRANDS_PER_LANE, max(counts) * memory // (2 * nbytes))
            warn(
                f"This loader reads at random from {nbytes / 1e9:,.1f} GB at a time, but {memory / 1e9:,.1f} GB of "
                f"memory are free, so it will be very slow. Pass shuffle_blocks={fitting} on every rank."
            )

    def _steps(self, start: Place) -> Generator[tuple[Any, Place], None, None]:
        stop_epoch = None if self._num_epochs is None else self._first_epoch + self._num_epochs
        appetite, column = _Appetite(self._feed, start.epoch), self._ordering.group_by_length
        groups = None if column is None else LengthGroups(self._feed, column, self._group_rows, self._ordering.seed)
        planned: deque[Portion] = deque()

        def requests() -> Iterator[Request]:
            for portion in self._schedule.portions(start, stop_epoch, lambda: appetite.rows):
                planned.append(portion)
                yield groups.regrouped(portion.request) if groups else portion.request

        following = with_pickle_setting(next)
        with closing(self._feed.stream(requests())) as parts:
            for part in parts:
                portion, columns = planned.popleft(), read_columns(part, part.schema.names)
                appetite.note(part.num_rows, part.nbytes)
                batches = self._batcher.batches(columns, part.schema, portion.bounds)
                for position in portion.reached:
                    yield following(batches), Place(portion.request.epoch, position)
