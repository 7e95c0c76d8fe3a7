"""`load_dataset` and `load_from_disk`."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, overload

import pyarrow as pa

from oncemap.api.core import Traits
from oncemap.cache.storage import public_url
from oncemap.dataset import Dataset, concatenate_datasets
from oncemap.dataset_dict import DatasetDict
from oncemap.plan.node import Node
from oncemap.settings import PathLike, Settings
from oncemap.sources.folders import FileFolder, FolderOp, is_metadata, labels_of
from oncemap.sources.listing import Listing
from oncemap.sources.resolve import Files, Resolved, Resolver, format_class, format_of
from oncemap.sources.saved import SavedSplit, read_saved
from oncemap.sources.scan import ScanOp
from oncemap.sources.splits import Term, parse_split
from oncemap.values.features import ClassLabel, Features, feature_of, schema_for

# Nothing is downloaded ahead or ever stale, and no script is run, so these have nothing to decide.
_NOT_NEEDED = (
    "download_config",
    "download_mode",
    "verification_mode",
    "keep_in_memory",
    "save_infos",
    "trust_remote_code",
)


@overload
def load_dataset(path: PathLike, name: str | None = None, *, split: str, **options: Any) -> Dataset: ...
@overload
def load_dataset(path: PathLike, name: str | None = None, *, split: list[str], **options: Any) -> list[Dataset]: ...
@overload
def load_dataset(path: PathLike, name: str | None = None, *, split: None = None, **options: Any) -> DatasetDict: ...


def load_dataset(
    path: PathLike,
    name: str | None = None,
    data_dir: PathLike | None = None,
    data_files: Files | Mapping[str, Files] | None = None,
    split: Any = None,
    cache_dir: PathLike | None = None,
    features: Any = None,
    *,
    revision: str | None = None,
    token: str | bool | None = None,
    streaming: bool = False,
    num_proc: int | None = None,
    storage_options: Mapping[str, Any] | None = None,
    **options: Any,
) -> Dataset | DatasetDict | list[Dataset]:
    """Loads files from disk, a bucket, the web or the Hugging Face Hub. docs/data.md has the formats and options.

    Args:
        path: A format: "parquet", "arrow", "json", "csv", "tsv", "text", "tfrecord", "webdataset", "imagefolder",
            "audiofolder" or "filefolder". Or else a file, a glob, a folder or a hub dataset such as "owner/name".
        name: One of the configurations in the README of a folder or a hub dataset.
        data_dir: The folder that relative `data_files` are in, or by itself the folder to load.
        data_files: A path, folder, glob or URL; a list of them; or a dict of those by split.
        split: Such as "train", "train[:10%]", "train[5:9]+test" or "all"; or a list of those. By default, a
            DatasetDict of all splits. Files without a split are "train".
        cache_dir: The cache for this dataset and those made from it, in the place of the configured one.
        features: The columns' types, to cast to.
        revision: A hub dataset's branch, tag or commit.
        token: For the hub. By default, that of `HF_TOKEN` or of `hf auth login`.
        streaming: Gives a lazy dataset, whose files are scanned as it is read.
        num_proc: At most this many files, or parts of them, are scanned at once.
        storage_options: For the files' filesystem, such as the keys to a bucket.
        options: Those of the format, such as `sep`, `encoding`, `field` or `on_error="skip"`.
    """
    settings = Settings.current(cache_dir)

    def options_for(url: str) -> Mapping[str, Any]:
        found = settings.options_for(storage_options, url)
        return {**found, "token": token} if token is not None and url.startswith("hf://") else found

    resolver = Resolver(
        options_for, settings.cache, {k: v for k, v in options.items() if k not in _NOT_NEEDED}, split == "all"
    )
    if data_files is not None and split is not None:
        by_split = data_files if isinstance(data_files, Mapping) else {"train": data_files}
        wanted = split if isinstance(split, list | tuple) else [split]
        names = {term.name for each in wanted for term in parse_split(str(each), list(map(str, by_split)))}
        # In other formats, all splits have a say in types or labels.
        if path in ("parquet", "json", "text", "arrow", "webdataset"):
            data_files = {name: files for name, files in by_split.items() if str(name) in names}
    resolved = resolver.resolve(os.fspath(path), name, data_dir, data_files, revision)
    loader = _Loader(resolved, settings, Traits(cache_dir, streaming), features, num_proc)
    if split is None:
        return DatasetDict({each: loader.whole(each) for each in resolved.splits})
    return (
        [loader.chosen(str(each)) for each in split] if isinstance(split, list | tuple) else loader.chosen(str(split))
    )


@dataclass(frozen=True)
class _Loader:
    resolved: Resolved
    settings: Settings
    traits: Traits
    features: Any
    num_proc: int | None

    def chosen(self, expression: str) -> Dataset:
        parts = list(map(self._part, parse_split(expression, self.resolved.splits)))
        return parts[0] if len(parts) == 1 else concatenate_datasets(parts)

    def _part(self, term: Term) -> Dataset:
        whole = self.whole(term.name)
        if term.start is None and term.stop is None:
            return whole
        if not self.traits.is_lazy:
            return whole.select(range(*term.bounds(len(whole))))
        if not f"{term.start or 0}{term.stop or 0}".isdigit():
            raise ValueError("A stream has no length, so its split can be cut only at row numbers from the start.")
        start, stop = term.bounds(2**62)
        return whole.skip(start).take(stop - start) if term.stop else whole.skip(start)

    def whole(self, split: str) -> Dataset:
        listing, format = self.resolved.splits[split], self.resolved.format
        if isinstance(format, FileFolder):
            node = self._folder(format, listing)
        else:
            siblings = [each for name, each in self._scans.items() if name != split and format.settles_types]
            node = Node(replace(self._scans[split], siblings=siblings))
        dataset = Dataset(node, self.traits)
        if self.features is not None:
            return dataset._with_features(self.features)
        return self._as_recorded(dataset, listing.declared)

    @cached_property
    def _scans(self) -> dict[str, ScanOp]:
        return {
            name: ScanOp(
                self.resolved.format, each._replace(declared=self._declared(each)), self.settings, self.num_proc
            )
            for name, each in self.resolved.splits.items()
        }

    def _declared(self, listing: Listing) -> pa.Schema:
        """Labels are first read as text, since their names may look like numbers."""
        if self.features is None:
            return listing.declared or pa.schema([(name, pa.string()) for name in self.resolved.labels])
        fields = schema_for(self.features)
        return pa.schema(pa.field(f.name, pa.string()) if isinstance(feature_of(f), ClassLabel) else f for f in fields)

    def _as_recorded(self, dataset: Dataset, recorded: pa.Schema) -> Dataset:
        """With the labels that a card names, and the order and the labels that our writer noted."""
        labels = {name: ClassLabel(names=names) for name, names in self.resolved.labels.items()}
        labels |= {
            name: each for name, each in Features.from_arrow_schema(recorded).items() if isinstance(each, ClassLabel)
        }
        if not labels and not len(recorded):
            return dataset
        features = dataset.features
        for name, label in labels.items():
            if name in features and features[name] != label:
                dataset = dataset.cast_column(name, label)
        is_shuffled = list(features) != recorded.names and set(features) == set(recorded.names)
        return dataset.select_columns(recorded.names) if is_shuffled else dataset

    def _folder(self, format: FileFolder, listing: Listing) -> Node:
        files = [source for source in listing.sources if not is_metadata(source)]
        metadata = [] if format.drop_metadata else list(filter(is_metadata, listing.sources))
        if not files:
            raise FileNotFoundError(
                f"There is no file for {format.name!r} in {public_url(', '.join(listing.patterns))}."
            )
        parents = []
        if metadata:
            kind = format_of(metadata, metadata[0].url)
            described = Listing([each._replace(path=each.path.replace("=", "")) for each in metadata], listing.patterns)
            parents = [Node(ScanOp(kind(), described, self.settings, self.num_proc))]
        return Node(FolderOp(format, files, metadata, self._labels, listing.others, self.settings.cache), parents)

    @cached_property
    def _labels(self) -> Any:
        assert isinstance(self.resolved.format, FileFolder)
        if self.features is not None and "label" in (asked := schema_for(self.features)).names:
            return feature_of(asked.field("label"))
        return labels_of(self.resolved.format, {name: each.sources for name, each in self.resolved.splits.items()})


def load_from_disk(
    dataset_path: PathLike, keep_in_memory: bool | None = None, storage_options: Mapping[str, Any] | None = None
) -> Dataset | DatasetDict:
    """Opens what `save_to_disk` wrote, ours or that of `datasets`, from a folder or an fsspec URL."""
    settings = Settings.current()
    saved = read_saved(dataset_path, settings.options_for(storage_options, dataset_path))

    def opened(split: SavedSplit) -> Dataset:
        node = Node(ScanOp(format_class("arrow")(), split.listing, settings, None))
        return Dataset(node).with_format(**split.format)

    return (
        DatasetDict({name: opened(each) for name, each in saved.items()}) if isinstance(saved, dict) else opened(saved)
    )
