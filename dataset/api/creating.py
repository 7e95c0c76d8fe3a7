"""Datasets from memory, generators, files and Ray."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, Self

import pyarrow as pa

from oncemap import nests
from oncemap.api.core import Traits
from oncemap.api.training import Training
from oncemap.plan.node import Node
from oncemap.plan.reshape import Reshape, counting
from oncemap.settings import PathLike, Settings
from oncemap.sources import memory, storing
from oncemap.sources.generator import GeneratorOp, shards_of
from oncemap.steps.function import StudiedFunction
from oncemap.steps.step import RunOptions
from oncemap.values.features import schema_for

_IN_MEMORY = RunOptions(keep_in_memory=True)


class Creating(Training):
    """`info`, `split` and `on_mixed_types` are accepted as in `datasets`, and have no effect."""

    @classmethod
    def from_arrow(cls, table: pa.Table | pa.RecordBatch, features: Any = None) -> Self:
        """Uses the table's memory without a copy."""
        return cls._of(memory.from_table(pa.table(table)))._with_features(features, _IN_MEMORY)

    @classmethod
    def from_dict(
        cls,
        mapping: Mapping[str, Any],
        features: Any = None,
        info: Any = None,
        split: Any = None,
        on_mixed_types: Any = None,
    ) -> Self:
        """From a list or an array for each column."""
        return cls.from_arrow(memory.columns_to_table(mapping), features)

    @classmethod
    def from_list(
        cls,
        mapping: Iterable[Mapping[str, Any]],
        features: Any = None,
        info: Any = None,
        split: Any = None,
        on_mixed_types: Any = None,
    ) -> Self:
        """From a dict for each row. Every key of any row becomes a column."""
        return cls.from_dict(memory.rows_to_columns(mapping), features)

    @classmethod
    def from_pandas(
        cls, df: Any, features: Any = None, info: Any = None, split: Any = None, preserve_index: bool | None = None
    ) -> Self:
        """An index that is not a plain range becomes a column, unless `preserve_index` is False."""
        columns = {str(name): column for name, column in df.items()}
        if len(columns) != len(df.columns):
            raise ValueError(f"The frame has columns of the same name: {list(df.columns)}.")
        if preserve_index or (preserve_index is None and type(df.index).__name__ != "RangeIndex"):
            for level, name in enumerate(df.index.names):
                name = f"__index_level_{level}__" if name is None or name in columns else str(name)
                columns[name] = df.index.get_level_values(level).to_series()
        return cls.from_dict(columns, features)

    @classmethod
    def from_polars(cls, df: Any, features: Any = None, info: Any = None, split: Any = None) -> Self:
        return cls.from_arrow(df.to_arrow(), features)

    @classmethod
    def from_generator(
        cls,
        generator: Callable[..., Iterable[Mapping[str, Any]]],
        features: Any = None,
        cache_dir: PathLike | None = None,
        keep_in_memory: bool = False,
        gen_kwargs: Mapping[str, Any] | None = None,
        num_proc: int | None = None,
        split: Any = None,
        fingerprint: str | None = None,
        *,
        streaming: bool = False,
        depends_on: Any = None,
    ) -> Self:
        """From a function that yields dicts. It is cached by its code and the files that it reads, like a map.

        Args:
            keep_in_memory: Neither reads the cache nor writes to it.
            gen_kwargs: Keyword arguments for the function.
            num_proc: If above 1, the function is called once for each item of the lists in `gen_kwargs`, with a
                list of that item, and the calls are cached and run apart.
            fingerprint: Like `new_fingerprint` in `map`.
            streaming: Gives a lazy dataset, which runs the generator in this process as it is read, uncached.
        """
        settings, keywords = Settings.current(cache_dir), dict(gen_kwargs or {})
        shards = shards_of(keywords) if (num_proc or 1) > 1 else [keywords]
        functions = [StudiedFunction(generator, each, lambda _: fingerprint, depends_on, settings) for each in shards]
        for function in functions if streaming else ():
            function.freeze(False)
        # A function that this one runs in has to see what it reads.
        op = GeneratorOp(functions, settings, num_proc, is_stored=not (keep_in_memory or settings.is_nested))
        return cls(Node(op), Traits(cache_dir, streaming))._with_features(features)

    @classmethod
    def from_parquet(cls, path_or_paths: Any, split: Any = None, features: Any = None, **options: Any) -> Any:
        """`load_dataset("parquet", data_files=path_or_paths, ...)`."""
        return _load("parquet", path_or_paths, features, options)

    @classmethod
    def from_json(cls, path_or_paths: Any, split: Any = None, features: Any = None, **options: Any) -> Any:
        """`load_dataset("json", data_files=path_or_paths, ...)`."""
        return _load("json", path_or_paths, features, options)

    @classmethod
    def from_csv(cls, path_or_paths: Any, split: Any = None, features: Any = None, **options: Any) -> Any:
        """`load_dataset("csv", data_files=path_or_paths, ...)`."""
        return _load("csv", path_or_paths, features, options)

    @classmethod
    def from_text(cls, path_or_paths: Any, split: Any = None, features: Any = None, **options: Any) -> Any:
        """`load_dataset("text", data_files=path_or_paths, ...)`."""
        return _load("text", path_or_paths, features, options)

    @classmethod
    def from_file(cls, filename: PathLike, info: Any = None, split: Any = None, in_memory: bool = False) -> Any:
        """From an Arrow IPC file."""
        return _load("arrow", filename, None, {})

    @classmethod
    def from_buffer(cls, buffer: Any, info: Any = None, split: Any = None) -> Self:
        """From an Arrow IPC stream in memory."""
        return cls.from_arrow(pa.ipc.open_stream(buffer).read_all())

    @classmethod
    def load_from_disk(
        cls, dataset_path: PathLike, keep_in_memory: bool | None = None, storage_options: Any = None
    ) -> Any:
        """`oncemap.load_from_disk`."""
        from oncemap.load import load_from_disk

        return load_from_disk(dataset_path, keep_in_memory, storage_options)

    @classmethod
    def from_arrow_refs(cls, tables: Sequence[Any]) -> Self:
        """From Arrow tables in Ray's object store. The workers store them in the cache."""
        from oncemap.cluster.objects import ObjectStore

        settings = Settings.current()
        settings.cache.prepare()
        store = ObjectStore(settings.address)
        stored = store.get([store.submit(partial(storing.store_table, settings.cache), table) for table in tables])
        return cls._of(storing.from_parsed([block for blocks in stored for block in blocks], settings.cache))

    @classmethod
    def from_ray(cls, dataset: Any) -> Self:
        """From a Ray Data dataset, which is run to its end. No row passes through this process."""
        return cls.from_arrow_refs(dataset.to_arrow_refs())

    @classmethod
    def from_elements(cls, elements: Iterable[Any]) -> Self:
        """From values of any type, which come back as they are: scalars, tuples, arrays, dicts and nests of them."""
        return cls._of(memory.from_elements(list(elements)), holds_elements=True)

    @classmethod
    def source(cls, source: Any) -> Self:
        """`from_elements` for anything with a length and items by position, under Grain's name."""
        return cls.from_elements(source[position] for position in range(len(source)))

    @classmethod
    def from_tensor_slices(cls, tensors: Any) -> Self:
        """An element for each position on the first axis of a list or an array, or of a dict or tuple of them."""
        return cls.from_elements(nests.unstack(tensors))

    @classmethod
    def from_tensors(cls, tensors: Any) -> Self:
        """A dataset with this one element."""
        return cls.from_elements([tensors])

    @classmethod
    def range(cls, *bounds: int) -> Self:
        """The integers of Python's `range`. Past a billion, the dataset is lazy."""
        numbers = range(*bounds)
        return cls(Node(Reshape(partial(counting, numbers))), Traits(is_lazy=len(numbers) > 10**9, holds_elements=True))

    def _with_features(self, features: Any, options: RunOptions | None = None) -> Self:
        return self if features is None else self._cast(schema_for(features), True, options or RunOptions())


def _load(kind: str, files: Any, features: Any, options: Mapping[str, Any]) -> Any:
    from oncemap.load import load_dataset

    return load_dataset(
        kind, data_files=files, split=None if isinstance(files, Mapping) else "train", features=features, **options
    )
