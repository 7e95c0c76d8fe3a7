"""`load_dataset`."""

import os
from collections.abc import Mapping, Sequence
from typing import Any, overload

from oncemap.api.core import Traits
from oncemap.dataset import Dataset
from oncemap.dataset_dict import DatasetDict
from oncemap.plan.node import Node
from oncemap.settings import PathLike, Settings
from oncemap.sources.format import Format
from oncemap.sources.json_lines import JsonLines
from oncemap.sources.listing import list_sources
from oncemap.sources.parquet import Parquet
from oncemap.sources.scan import ScanOp

_FORMATS: dict[str, Format] = {"parquet": Parquet(), "json": JsonLines()}

Files = PathLike | Sequence[PathLike]


@overload
def load_dataset(path: str, name: str | None = None, *, split: str, **options: Any) -> Dataset: ...
@overload
def load_dataset(path: str, name: str | None = None, *, split: None = None, **options: Any) -> DatasetDict: ...


def load_dataset(  # type: ignore[misc]
    path: str,
    name: str | None = None,
    data_dir: PathLike | None = None,
    data_files: Files | Mapping[str, Files] | None = None,
    split: str | None = None,
    cache_dir: PathLike | None = None,
    features: Any = None,
    *,
    streaming: bool = False,
    num_proc: int | None = None,
    storage_options: Mapping[str, Any] | None = None,
) -> Dataset | DatasetDict:
    """Loads Parquet or JSON Lines files. Parquet is read in place; JSON is parsed once, into the cache.

    Args:
        path: The format: "parquet" or "json".
        name: Has no effect on files.
        data_dir: The folder that relative `data_files` are in, or by itself the folder to load.
        data_files: A path, folder, glob or URL; a list of them; or a dict of those by split.
        split: The split to return. Files without a split are "train". By default, a DatasetDict of all.
        cache_dir: The cache for this dataset and those made from it, in the place of the configured one.
        features: The columns' types, to cast to.
        streaming: Gives a lazy dataset, whose files are scanned as it is read.
        num_proc: At most this many files are scanned at once.
        storage_options: For the files' filesystem, such as the keys to a bucket.
    """
    if path not in _FORMATS:
        raise ValueError(f"Cannot load {path!r}. Pass one of {list(_FORMATS)}, and the files as data_files.")
    if data_files is None and data_dir is None:
        raise ValueError("Pass data_files or data_dir to say which files to load.")
    by_split = data_files if isinstance(data_files, Mapping) else {"train": data_files or ""}
    if split is not None and split not in by_split:
        raise ValueError(f"There is no split {split!r}. The splits are {list(by_split)}.")
    settings = Settings.current(cache_dir)
    options = settings.storage_options if storage_options is None else storage_options

    def load(files: Files) -> Dataset:
        listed = [files] if isinstance(files, str | os.PathLike) else files
        patterns = [_within(data_dir, os.fspath(pattern)) for pattern in listed]
        sources = list_sources(patterns, _FORMATS[path].extensions, options)
        loaded = Dataset(
            Node(ScanOp(_FORMATS[path], sources, patterns, settings, num_proc)), Traits(cache_dir, streaming)
        )
        return loaded._with_features(features)

    if split is not None:
        return load(by_split[split])
    return DatasetDict({split_name: load(files) for split_name, files in by_split.items()})


def _within(folder: PathLike | None, pattern: str) -> str:
    if folder is None and not pattern:
        raise ValueError("data_files is empty.")
    return pattern if folder is None or "://" in pattern else os.path.join(folder, pattern)
