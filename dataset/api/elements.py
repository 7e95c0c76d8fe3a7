"""The transforms of Grain and tf.data. They work on elements of any type, and a result replaces its element."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial, reduce
from typing import Any, Self

from oncemap import adapters, nests
from oncemap.api.core import Names, at_least, names_of
from oncemap.api.mapping import limit_of, method_of
from oncemap.api.ordering import Ordering
from oncemap.elements import as_elements
from oncemap.formats import Format
from oncemap.plan import batching, grouping, reshape, zipping
from oncemap.plan.reshape import EachPart, Reshape
from oncemap.steps.elementwise import ElementCalling, unpacking_if_needed
from oncemap.steps.function import name_of
from oncemap.steps.op import Work
from oncemap.steps.step import RunOptions

_ENDLESS_COUNT = 2**62
# In the order in which to look for them on a transform object.
_METHODS = ("random_map", "map_with_index", "flat_map", "map", "filter")


class TransformingElements(Ordering):
    """Methods that take a function also take `map`'s version, new_fingerprint, depends_on, stateful and num_proc."""

    def seed(self, seed: int) -> Self:
        """Seeds the random maps and shuffles that follow. Each gets a seed of its own, as in Grain."""
        at_least(0, seed=seed)
        return self._with(seeds=((seed, 0),))

    def apply(self, transformations: Any) -> Self:
        """Applies a function of the whole dataset, a transform object of ours or Grain's, or a list of those."""
        if isinstance(transformations, list | tuple):
            return reduce(type(self).apply, transformations, self)
        transform = transformations
        if callable(transform):
            if not isinstance(result := transform(self), type(self)):
                raise TypeError(f"The function must return a Dataset, but returned a {type(result).__name__}.")
            return result
        if hasattr(transform, "batch_size") and hasattr(transform, "drop_remainder"):
            batch_fn = getattr(transform, "batch_fn", None) or nests.stack
            return self.batch(transform.batch_size, drop_remainder=transform.drop_remainder, batch_fn=batch_fn)
        if (name := next((name for name in _METHODS if hasattr(transform, name)), None)) is None:
            raise TypeError(f"Cannot apply a {type(transform).__name__}: it is no function and no transform.")
        applied: Self = getattr(self, name)(transform)
        return applied

    def map_with_index(self, transform: Any, **options: Any) -> Self:
        """Replaces each element by `transform(index, element)`."""
        return self._each(transform, ElementCalling(name="map_with_index", index="first"), options, True)

    def random_map(self, transform: Any, *, seed: int | None = None, **options: Any) -> Self:
        """Replaces each element by `transform(element, rng)`. The numbers are Grain's, for equal positions."""
        seed = self._next_seed() if seed is None else seed
        if seed is None:
            raise ValueError("random_map needs a seed. Call ds.seed(k) first, or pass seed=k.")
        return self._each(transform, ElementCalling(name="random_map", seed=seed), options, True)

    def flat_map(self, transform: Any, max_fan_out: int | None = None, **options: Any) -> Self:
        """Replaces each element by those of the list, generator or dataset that `transform` returns."""
        limit = getattr(transform, "max_fan_out", None) if max_fan_out is None else max_fan_out
        return self._each(
            transform, ElementCalling("flat_map", max_fan_out=limit, may_unpack=callable(transform)), options
        )

    def batch(
        self,
        batch_size: int | None = None,
        by_column: Names | bool | None = None,
        drop_last_batch: bool = False,
        num_proc: int | None = None,
        new_fingerprint: str | None = None,
        *,
        drop_remainder: bool = False,
        batch_fn: Callable[[Sequence[Any]], Any] | None = None,
    ) -> Self:
        """Makes one element of each `batch_size`, across the whole dataset.

        Rows become a dict of lists, as in `datasets`. A dataset of elements gets an array for each leaf, as in Grain.

        Args:
            by_column: Batches the neighbouring rows that agree in these columns. A bool here is `drop_remainder`.
            drop_last_batch: `datasets`' name for `drop_remainder`, which drops a last batch that is not full.
            batch_fn: Makes a batch from the list of its elements.
        """
        if not isinstance(by_column, bool | None):
            if batch_fn is not None or drop_last_batch or drop_remainder:
                raise ValueError(
                    "Batches by_column have no fixed size to drop, and no batch_fn. Map over them instead."
                )
            return self._transform(Reshape(partial(grouping.by_column, names_of(by_column))))
        at_least(1, batch_size=batch_size)
        in_batches = Reshape(
            partial(batching.batched, batch_size or 1, bool(by_column or drop_last_batch or drop_remainder))
        )
        if batch_fn is None and not self._traits.holds_elements:
            return self._transform(in_batches)
        lists = self._as_given()._then(EachPart(as_elements))._then(in_batches)
        return lists._each(batch_fn or nests.stack, ElementCalling(name="batch"), {"num_proc": num_proc})

    def padded_batch(
        self, batch_size: int, padded_shapes: Any = None, padding_values: Any = None, drop_remainder: bool = False
    ) -> Self:
        """Like `batch`, with each leaf padded on the right to the batch's longest. Lists count as arrays.

        Args:
            padded_shapes: A list of sizes, None for the longest; or a dict or tuple with one for each leaf.
            padding_values: One value, or a dict or tuple of them. By default 0, or the empty string.
        """
        pad = partial(nests.pad_and_stack, shapes=padded_shapes, fill=padding_values)
        return self.batch(batch_size, drop_remainder=drop_remainder, batch_fn=pad)

    def unbatch(self) -> Self:
        """Splits each element along the first axis of its leaves."""
        return self._each(nests.unstack, ElementCalling("flat_map", "unbatch"), {}, stays_rows=True)

    def window(self, size: int, shift: int | None = None, stride: int = 1, drop_remainder: bool = False) -> Self:
        """Windows of up to `size` elements, `stride` apart, each beginning `shift` (or `size`) after the last.

        Each leaf of a window is a list that also has a dataset's methods.
        """
        at_least(1, size=size, shift=size if shift is None else shift, stride=stride)
        lists = self._as_given()._then(Reshape(partial(grouping.windows, size, shift or size, stride, drop_remainder)))
        return lists._each(nests.window_per_leaf, ElementCalling(name="window"), {})

    def zip(self, *others: Any) -> Any:
        """Tuples of elements, as many as the shortest dataset has.

        Call it as `a.zip(b)`, `Dataset.zip(a, b)`, `Dataset.zip((a, b))` or, for dicts, `Dataset.zip({"x": a})`.
        """
        given: Any = (self, *others) if isinstance(self, TransformingElements) else self
        if not isinstance(given, Mapping | list | tuple):
            raise TypeError(f"zip takes datasets, and tuples or dicts of them, but got a {type(given).__name__}.")
        names, members = (list(given), given.values()) if isinstance(given, Mapping) else (None, given)
        first, *rest = (
            each._as_given() if isinstance(each, TransformingElements) else TransformingElements.zip(each)
            for each in members
        )
        return first._transform(
            Reshape(partial(zipping.zipped, names), all), *rest, holds_elements=True, format=Format()
        )

    def enumerate(self, start: int = 0) -> Self:
        """Tuples of a count and the element."""
        counts = partial(reshape.counting, range(start, start + _ENDLESS_COUNT), _ENDLESS_COUNT)
        numbered = Reshape(lambda stream: zipping.zipped(None, counts(), stream))
        return self._as_given()._transform(numbered, holds_elements=True, format=Format())

    def scan(self, initial_state: Any, scan_func: Callable[[Any, Any], tuple[Any, Any]], **options: Any) -> Self:
        """A map with a state: `scan_func(state, element)` returns the next state and the result. It runs in order."""
        scanner = adapters.Scanner(scan_func, initial_state)
        return self._each(scanner, ElementCalling(name="scan"), {**options, "stateful": True}, name=name_of(scan_func))

    def reduce(self, initial_state: Any, reduce_func: Callable[[Any, Any], Any]) -> Any:
        """Folds the elements into one value, in this process. It is not cached."""
        if self.is_endless:
            raise ValueError("This dataset is endless. Cut it with take(n) first.")
        return reduce(reduce_func, self, initial_state)

    def group_by_window(
        self,
        key_func: Callable[..., Any],
        reduce_func: Callable[[Any, Any], Iterable[Any]],
        window_size: int | None = None,
        window_size_func: Callable[[Any], int] | None = None,
    ) -> Self:
        """Gathers the elements with equal keys, and replaces each window by those of `reduce_func(key, window)`.

        A window is handed on once it is full; at the end the others follow, in the order of their keys.
        """
        if (window_size is None) == (window_size_func is None):
            raise ValueError("Pass one of window_size and window_size_func.")
        keys = self._each(
            partial(adapters.key_of_element, unpacking_if_needed(key_func)),
            ElementCalling(name="key"),
            {},
            name=name_of(key_func),
        )
        size_of = window_size_func or (lambda key: window_size or 0)
        groups = keys._then(Reshape(partial(grouping.by_key, size_of)), self._as_given(), seeds=self._traits.seeds)
        return groups._each(
            partial(adapters.reduce_window, reduce_func),
            ElementCalling("flat_map", "group_by_window"),
            {},
            name=name_of(reduce_func),
        )

    def bucket_by_sequence_length(
        self,
        element_length_func: Callable[..., int],
        bucket_boundaries: Sequence[int],
        bucket_batch_sizes: Sequence[int],
        padded_shapes: Any = None,
        padding_values: Any = None,
        pad_to_bucket_boundary: bool = False,
        no_padding: bool = False,
        drop_remainder: bool = False,
    ) -> Self:
        """Padded batches of elements of similar length. A length that equals a boundary goes to the bucket above."""
        boundaries, sizes = list(bucket_boundaries), list(bucket_batch_sizes)
        if len(sizes) != len(boundaries) + 1 or boundaries != sorted(boundaries):
            raise ValueError("The boundaries must ascend, and there must be one more batch size than boundaries.")
        padding = None if no_padding else (padded_shapes, padding_values)
        bucket_of = partial(adapters.bucket_of, unpacking_if_needed(element_length_func), boundaries)
        batcher = adapters.BucketBatcher(boundaries, sizes, padding, pad_to_bucket_boundary, drop_remainder)
        return self.group_by_window(bucket_of, batcher, window_size_func=sizes.__getitem__)

    def interleave(
        self,
        map_func: Callable[..., Iterable[Any]],
        cycle_length: int | None = None,
        block_length: int | None = None,
        num_parallel_calls: int | None = None,
        deterministic: bool | None = None,
    ) -> Self:
        """Opens `cycle_length` of the datasets or lists that `map_func` returns, and takes from each in turn.

        Args:
            cycle_length: 16 by default, whatever the machine, so that the order is the same anywhere.
            block_length: How many elements it takes in a turn; 1 by default.
            num_parallel_calls: Caps the tasks that run `map_func` at once.
            deterministic: False lets a lazy dataset open its inputs as they are ready.
        """
        cycle_length, block_length = 16 if cycle_length in (None, -1) else cycle_length, block_length or 1
        at_least(1, cycle_length=cycle_length, block_length=block_length)
        options = RunOptions(limit_of(num_parallel_calls), in_order=deterministic is not False)
        work = Work(partial(adapters.collect, unpacking_if_needed(map_func)), options=options, name=name_of(map_func))
        collected = self._as_given()._then(
            self._step(work, ElementCalling(name="interleave")), holds_elements=True, format=Format()
        )
        return collected._transform(Reshape(partial(grouping.interleaved, cycle_length, block_length)))

    def cache(self, filename: str = "") -> Self:
        """For tf.data chains. Every step is cached already."""
        return self

    def prefetch(self, buffer_size: int) -> Self:
        """For tf.data chains. A lazy dataset works ahead already."""
        return self

    def _each(
        self,
        transform: Any,
        calling: ElementCalling,
        options: Mapping[str, Any],
        differs_by_epoch: bool = False,
        name: str | None = None,
        stays_rows: bool = False,
    ) -> Self:
        function, own_name = method_of(transform, calling.name or calling.kind)
        work = _work(function, name or own_name, **options)
        changes: dict[str, Any] = {} if stays_rows else {"holds_elements": True, "format": Format()}
        source = self if stays_rows else self._as_given()
        return source._transform(self._step(work, calling, differs_by_epoch), **changes)


def _work(
    function: Any,
    name: str,
    *,
    version: str | None = None,
    new_fingerprint: str | None = None,
    depends_on: Any = None,
    stateful: bool | None = None,
    num_proc: int | None = None,
) -> Work:
    return Work(function, {}, version, depends_on, stateful, RunOptions(num_proc), name, new_fingerprint)
