"""Between preprocessing and a training loop: mixing, packing and the loader."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Self

from oncemap.api.core import Names, at_least, checked_datasets, names_of
from oncemap.api.elements import TransformingElements
from oncemap.formats import Format
from oncemap.frames import unique_caller
from oncemap.plan.batching import without_seams
from oncemap.plan.proportions import Proportional, shares_of
from oncemap.plan.reshape import Reshape
from oncemap.pytorch import rank_and_world_size
from oncemap.steps.op import Work
from oncemap.steps.packing import Packing, Strategy, is_packable
from oncemap.steps.step import RunOptions

if TYPE_CHECKING:
    from oncemap.loading.loader import Loader


class Training(TransformingElements):
    @classmethod
    def mix(cls, datasets: Sequence[Self], weights: Sequence[float] | None = None) -> Self:
        """A lazy dataset with rows of each in these proportions, evenly spread: weights [2, 1] give a a b a a b.

        It ends when the first has given all its rows; mix `ds.repeat()` to go on. The next epoch of a loader or a
        `repeat` goes on with the rows that are not used yet.
        """
        first, *others = checked_datasets(datasets)
        if weights is not None and len(weights) != len(datasets):
            raise ValueError(f"There are {len(datasets)} datasets, but {len(weights)} weights.")
        if len({id(each._traits.format.transform) for each in datasets}) > 1:
            raise ValueError("The datasets have differing transforms. Give each its own with lazy().map(...) instead.")
        shares = shares_of([1] * len(datasets) if weights is None else weights)
        return first.lazy()._combined(Proportional(shares), *others)

    def pack(
        self,
        length: int | Mapping[str, int],
        columns: Names | None = None,
        *,
        strategy: Strategy = "concatenate",
        pad: Mapping[str, float] | None = None,
        num_bins: int = 256,
        num_proc: int | None = None,
    ) -> Self:
        """Packs sequences of numbers into rows of one length, block by block. The other columns are left out.

        Each column `c` gains `c_segment_ids`, which numbers a row's sequences from 1 and is 0 in the padding, and
        `c_positions`, which counts within each from 0.

        Args:
            length: Of the rows. For first-fit it may be a dict, with a length for each column.
            columns: By default, all that hold flat lists or arrays of numbers.
            strategy: "concatenate" joins the sequences and cuts them wherever a row ends, so only a block's last row
                is padded. "first_fit" never cuts: each goes to the first open row that has room.
            pad: The padding of some columns, such as -100 for labels. The others get 0.
            num_bins: How many rows first-fit keeps open. More waste less.
            num_proc: The most tasks that run at once.
        """
        if strategy not in ("concatenate", "first_fit"):
            raise ValueError(f"strategy must be 'concatenate' or 'first_fit', got {strategy!r}.")
        if isinstance(length, Mapping):
            widths = {name: length[name] for name in length if columns is None or name in names_of(columns)}
        else:
            names = [each.name for each in self._schema if is_packable(each.type)] if columns is None else columns
            widths = dict.fromkeys(names_of(names), length)
        if not widths:
            raise ValueError(f"None of the columns {self.column_names} holds lists of numbers. Tokenize first.")
        for width in widths.values():
            at_least(1, length=width, num_bins=num_bins)
        if strategy == "concatenate" and len(set(widths.values())) > 1:
            raise ValueError('Columns are split together, so they need one length. See strategy="first_fit".')
        if unknown := [name for name in pad or () if name not in widths]:
            raise ValueError(f"pad names {unknown[0]!r}, but the columns that are packed are {list(widths)}.")
        packing = Packing(
            {name: int(width) for name, width in widths.items()}, strategy, int(num_bins), dict(pad or {})
        )
        step = self._step(Work(options=RunOptions(num_proc), name=", ".join(widths)), packing)
        return self._then(Reshape(without_seams))._transform(step, format=replace(self._traits.format, columns=None))

    def loader(
        self,
        batch_size: int | None = 1,
        *,
        shuffle: bool = False,
        seed: int | None = None,
        rank: int | None = None,
        world_size: int | None = None,
        num_epochs: int | None = 1,
        drop_remainder: bool = False,
        collate_fn: Callable[[list[Any]], Any] | None = None,
        format: str | None = None,
        pad: bool | Mapping[str, float | None] = False,
        pad_to_multiple_of: int | None = None,
        group_by_length: str | None = None,
        shuffle_blocks: int = 128,
        sampler: Any = None,
    ) -> "Loader":
        """One rank's batches for a training loop. Its `state_dict()` resumes it, on any number of ranks.

        Lazy steps at the end that give one row for each run ahead of the loop, on this rank's rows alone, and are not
        stored. All before them is run to its end, and cached, before the first batch.

        Args:
            batch_size: For each rank. None gives single rows, for a dataset whose rows are batches.
            shuffle: Whether each epoch has a random order of its own.
            seed: Of the shuffle; all ranks need the same. By default it follows from `ds.seed(k)`, or else is 0.
            rank: By default that of `torch.distributed` if it is initialised, or else 0.
            world_size: Likewise, or else 1.
            num_epochs: None is endless. No batch spans two.
            drop_remainder: Drops an epoch's last global batch if it is not full. Otherwise that is divided evenly,
                and a rank for which no row is left repeats another rank's.
            collate_fn: Makes a batch from the list of its rows, in the loop's thread.
            format: As in `with_format`; by default the dataset's. Elements are stacked into arrays.
            pad: Pads lists of numbers on the right to the batch's longest: with 0, or by a dict with other values
                for some columns. None there leaves a column as it is.
            pad_to_multiple_of: Rounds the padded length up. It implies `pad`.
            group_by_length: A column of lists, text or lengths. Rows of similar length then share a batch.
            shuffle_blocks: The most blocks that a shuffle draws on at a time, all ranks together.
            sampler: An IndexSampler, ours or Grain's, in the place of `shuffle`, `seed`, `rank`, `world_size` and
                `num_epochs`.
        """
        from oncemap.loading.batches import Batcher, Padding
        from oncemap.loading.loader import Loader
        from oncemap.loading.order import STRANDS_PER_LANE, Shuffling
        from oncemap.loading.planning import feed_of
        from oncemap.loading.sampler import IndexSampler
        from oncemap.loading.schedule import Schedule
        from oncemap.loading.state import Ordering

        if sampler is not None:
            if (shuffle, seed, rank, world_size, num_epochs) != (False, None, None, None, 1):
                raise ValueError("Pass a sampler, or shuffle, seed, rank, world_size and num_epochs; not both.")
            sampler = IndexSampler.like(sampler)
            shuffle, seed, num_epochs, shard = sampler.shuffle, sampler.seed, sampler.num_epochs, sampler.shard_options
            rank, world_size, drop_remainder = (
                shard.shard_index,
                shard.shard_count,
                drop_remainder or shard.drop_remainder,
            )
        is_of_all_ranks = rank is None and world_size is None
        rank, world_size = _place_in_world(rank, world_size)
        seed = self._next_seed() or 0 if seed is None else seed
        own_size, multiple = (
            1 if batch_size is None else batch_size,
            1 if pad_to_multiple_of is None else pad_to_multiple_of,
        )
        at_least(0, seed=seed, num_epochs=num_epochs or 0)
        at_least(1, batch_size=own_size, pad_to_multiple_of=multiple)
        at_least(STRANDS_PER_LANE, shuffle_blocks=shuffle_blocks)
        if not isinstance(pad, bool | Mapping):
            raise TypeError(f"pad must be True or a dict with a value for some columns, got {pad!r}.")
        is_padded = pad is not False or pad_to_multiple_of is not None
        padding = Padding({} if isinstance(pad, bool) else dict(pad), multiple) if is_padded else None
        chosen = self._traits.format
        if format is not None:
            if chosen.transform is not None:
                raise ValueError("The dataset has a transform, which makes the batches. Leave out format.")
            chosen = replace(chosen, type=Format.canonical(format))
        batcher = Batcher(chosen, self._traits.holds_elements, batch_size is None, padding, collate_fn)
        ordering = Ordering(bool(shuffle), int(seed), int(shuffle_blocks), group_by_length)
        feed = feed_of(self._node_at_epoch_0, Shuffling(int(seed), int(shuffle_blocks)) if shuffle else None)
        if sampler is not None and sampler.num_records != feed.length(0):
            raise ValueError(f"The sampler has {sampler.num_records:,} records, but the dataset {feed.length(0)}.")
        schedule = Schedule(feed, int(own_size), rank, world_size, drop_remainder)
        name = unique_caller() if is_of_all_ranks and world_size > 1 else None
        loader = Loader(schedule, batcher, ordering, num_epochs, name)
        loader.set_epoch(int(self._epoch))
        return loader


def _place_in_world(rank: int | None, world_size: int | None) -> tuple[int, int]:
    own_rank, own_size = rank_and_world_size()
    if rank is None and world_size not in (None, 1, own_size):
        raise ValueError(f"With world_size={world_size!r}, pass rank too.")
    world_size = own_size if world_size is None else world_size
    rank = own_rank * (world_size > 1) if rank is None else rank
    at_least(1, world_size=world_size)
    at_least(0, rank=rank)
    if rank >= world_size:
        raise ValueError(f"rank must be below world_size, which is {world_size}; got {rank}.")
    return int(rank), int(world_size)
