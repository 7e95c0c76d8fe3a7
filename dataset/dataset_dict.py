"""Datasets by split."""

import textwrap
from typing import Any

from oncemap.dataset import Dataset


class DatasetDict(dict[str, Dataset]):
    """Each method is that of `Dataset`, applied to every split."""

    def map(self, *args: Any, **options: Any) -> "DatasetDict":
        return DatasetDict({name: split.map(*args, **options) for name, split in self.items()})

    def filter(self, *args: Any, **options: Any) -> "DatasetDict":
        return DatasetDict({name: split.filter(*args, **options) for name, split in self.items()})

    @property
    def num_rows(self) -> dict[str, int]:
        return {name: split.num_rows for name, split in self.items()}

    @property
    def column_names(self) -> dict[str, list[str]]:
        return {name: split.column_names for name, split in self.items()}

    @property
    def cache_files(self) -> dict[str, list[dict[str, str]]]:
        return {name: split.cache_files for name, split in self.items()}

    def __missing__(self, key: object) -> Dataset:
        raise KeyError(f"There is no split {key!r}. Choose one of {list(self)} first, as in ds['train'][0].")

    def __repr__(self) -> str:
        splits = "\n".join(f"{name}: {split!r}" for name, split in self.items())
        return f"DatasetDict({{\n{textwrap.indent(splits, '    ')}\n}})"
