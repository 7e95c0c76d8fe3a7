"""Datasets by split."""

import textwrap
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from html import escape
from typing import Any

from oncemap.dataset import Dataset
from oncemap.settings import PathLike, Settings
from oncemap.steps.relay import across_splits
from oncemap.writers.output import WriteOptions
from oncemap.writers.saving import save_splits

_TRANSFORMS = frozenset(
    """align_labels_with_mapping apply cast cast_column class_encode_column drop_duplicates filter flatten
    flatten_indices lazy materialize pack remove_columns rename_column rename_columns select_columns sort
    with_format with_transform""".split()  # noqa: SIM905
)
_IN_PLACE = frozenset({"set_format", "set_transform", "reset_format"})
_PROPERTIES = frozenset({"cache_files", "column_names", "data", "errors", "num_columns", "num_rows", "shape"})


class DatasetDict(dict[str, Dataset]):
    """It has the methods and properties of `Dataset` that its namesake in `datasets` has, for all splits at once."""

    def __getattr__(self, name: str) -> Any:
        if name in _PROPERTIES:
            return {split: getattr(dataset, name) for split, dataset in self.items()}
        if name not in _TRANSFORMS | _IN_PLACE:
            raise AttributeError(f"A DatasetDict has no {name!r}. Choose one of the splits {list(self)} first.")

        def for_each(*args: Any, **options: Any) -> "DatasetDict | None":
            options.pop("cache_file_names", None)
            with across_splits():
                results = {split: getattr(dataset, name)(*args, **options) for split, dataset in self.items()}
            return None if name in _IN_PLACE else DatasetDict(results)

        return for_each

    def __dir__(self) -> list[str]:
        return [*super().__dir__(), *_TRANSFORMS, *_IN_PLACE, *_PROPERTIES]

    def map(
        self, function: Any = None, *args: Any, with_split: bool = False, cache_file_names: Any = None, **options: Any
    ) -> "DatasetDict":
        """With `with_split`, the function also gets the split's name, as its last positional argument."""
        results = DatasetDict()
        with across_splits():
            for split, dataset in self.items():
                options["cache_file_name"] = (cache_file_names or {}).get(split)
                results[split] = dataset.map(_WithSplit(function, split) if with_split else function, *args, **options)
        return results

    def shuffle(self, seeds: Any = None, seed: Any = None, generators: Any = None, **options: Any) -> "DatasetDict":
        """Takes one seed for all splits, or a dict of them."""
        seeds = seed if seeds is None else seeds
        by_split = seeds if isinstance(seeds, dict) else dict.fromkeys(self, seeds)
        return DatasetDict(
            (split, dataset.shuffle(by_split[split], (generators or {}).get(split), **options))
            for split, dataset in self.items()
        )

    def save_to_disk(
        self,
        dataset_dict_path: PathLike,
        max_shard_size: int | str | None = None,
        num_shards: Mapping[str, int] | None = None,
        num_proc: int | None = None,
        storage_options: Mapping[str, Any] | None = None,
        *,
        overwrite: bool = False,
    ) -> None:
        """`Dataset.save_to_disk`, with a folder for each split."""
        options = WriteOptions(overwrite, None, None, (), num_proc, storage_options)
        splits = {
            str(name): dataset._saving(max_shard_size, replace(options, num_files=(num_shards or {}).get(name)))
            for name, dataset in self.items()
        }
        settings = next((dataset._settings for dataset in self.values()), Settings.current())
        save_splits(splits, dataset_dict_path, options, settings)

    load_from_disk = Dataset.load_from_disk
    from_csv, from_json = Dataset.from_csv, Dataset.from_json
    from_parquet, from_text = Dataset.from_parquet, Dataset.from_text

    def unique(self, column: str) -> dict[str, list[Any]]:
        return {split: dataset.unique(column) for split, dataset in self.items()}

    @contextmanager
    def formatted_as(self, *args: Any, **options: Any) -> Iterator[None]:
        with ExitStack() as stack:
            for dataset in self.values():
                stack.enter_context(dataset.formatted_as(*args, **options))
            yield

    def __missing__(self, key: object) -> Dataset:
        raise KeyError(f"There is no split {key!r}. Choose one of {list(self)} first, as in ds['train'][0].")

    def _repr_html_(self) -> str | None:
        parts = {name: dataset._repr_html_() for name, dataset in self.items()}
        return (
            "".join(f"<h4>{escape(str(name))}</h4>{part}" for name, part in parts.items())
            if all(parts.values())
            else None
        )

    def __repr__(self) -> str:
        splits = "\n".join(f"{name}: {split!r}" for name, split in self.items())
        return f"DatasetDict({{\n{textwrap.indent(splits, '    ')}\n}})"


class _WithSplit:
    def __init__(self, function: Any, split: str) -> None:
        self._function, self._split, self.__name__ = function, split, getattr(function, "__name__", "function")

    def __call__(self, *args: Any, **keywords: Any) -> Any:
        return self._function(*args, self._split, **keywords)
