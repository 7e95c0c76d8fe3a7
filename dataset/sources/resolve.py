"""From the arguments of `load_dataset` to a format, and the files of each split."""

import os
import posixpath
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from glob import has_magic
from importlib import import_module
from typing import Any, NamedTuple
from urllib.parse import quote

from oncemap.cache.storage import full_name, public_url
from oncemap.cache.store import Cache
from oncemap.settings import PathLike
from oncemap.sources.card import matching, read_config
from oncemap.sources.folders import METADATA_EXTENSIONS, FileFolder, is_metadata
from oncemap.sources.format import FileFormat, Source
from oncemap.sources.listing import Listing, Options, list_sources
from oncemap.sources.saved import STATE
from oncemap.sources.splits import infer_splits
from oncemap.sources.streams import extension_of

Files = PathLike | Sequence[PathLike]

# In the order of preference, where a folder has as many files of one as of another.
_FORMATS = {
    "parquet": "parsers.parquet.Parquet",
    "arrow": "parsers.arrow.Arrow",
    "json": "parsers.json_lines.Json",
    "csv": "parsers.delimited.Csv",
    "tsv": "parsers.delimited.Tsv",
    "tfrecord": "parsers.tfrecord.TfRecord",
    "webdataset": "parsers.webdataset.WebDataset",
    "imagefolder": "folders.ImageFolder",
    "audiofolder": "folders.AudioFolder",
    "text": "parsers.text.Text",
    "filefolder": "folders.FileFolder",
}
_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_HUB_ROOT = re.compile(r"hf://datasets/[^/@]+/[^/@]+(?=/|$)")
# These tune the readers of `datasets`, and change no row.
_WITHOUT_EFFECT = frozenset({"chunksize", "block_size", "batch_size", "use_threads", "newlines_in_values", "engine"})


class Resolved(NamedTuple):
    format: FileFormat
    splits: Mapping[str, Listing]
    labels: Mapping[str, list[str]] = {}


def format_class(name: str) -> type[FileFormat]:
    """Imported only now, which keeps the start of a program short."""
    module, _, attribute = _FORMATS[name].rpartition(".")
    kind: type[FileFormat] = getattr(import_module(f"oncemap.sources.{module}"), attribute)
    return kind


def format_of(sources: Sequence[Source], where: str) -> type[FileFormat]:
    """That of the commonest extension."""
    files = [source for source in sources if not is_metadata(source)] or sources
    counts = Counter(extension_of(source.file.url) for source in files)
    best = max(map(format_class, _FORMATS), key=lambda kind: sum(counts[each] for each in kind.extensions))
    if counts.keys().isdisjoint(best.extensions):
        problem = (
            "has only a loading script, which is never run" if ".py" in counts else "has no file of a known format"
        )
        raise FileNotFoundError(f"{where} {problem}. Name one of {list(_FORMATS)}, and pass the files as data_files.")
    return best


@dataclass(frozen=True)
class Resolver:
    storage_options: Options
    cache: Cache
    format_options: Mapping[str, Any]
    wants_all: bool  # also the files that are in no split

    def resolve(
        self, path: str, name: str | None, data_dir: PathLike | None, data_files: Any, revision: str | None
    ) -> Resolved:
        folder = None if data_dir is None else _at_revision(os.fspath(data_dir), revision)
        by_split = None if data_files is None else _patterns_by_split(data_files, revision)
        if path not in _FORMATS:
            return self._repository(_at_revision(_place_of(path), revision), name, folder, by_split)
        format = self._format(format_class(path), {})
        if by_split is None and folder is None:
            raise ValueError("Pass data_files or data_dir to say which files to load.")
        if by_split is None:
            listing = self._list([folder or "."], format)
            inferred = infer_splits(listing.sources, self.wants_all, isinstance(format, FileFolder))
            splits = {split: listing.narrowed_to(each) for split, each in inferred.items()}
        else:
            within = {split: [_within(folder, each) for each in patterns] for split, patterns in by_split.items()}
            listed = {split: self._list(patterns, format) for split, patterns in within.items()}
            splits = {split: listing.narrowed_to(listing.sources) for split, listing in listed.items()}
        return Resolved(self._format(type(format), _recorded_options(splits, type(format))), splits)

    def _list(self, patterns: list[str], format: FileFormat | None) -> Listing:
        extensions = format.extensions if format else ()
        if extensions and isinstance(format, FileFolder):
            extensions += METADATA_EXTENSIONS
        listing = list_sources(patterns, extensions or None, self.storage_options, self.cache)
        if isinstance(format, FileFolder):
            return listing._replace(sources=_of_format(listing.sources, type(format)))
        return listing

    def _repository(
        self, place: str, name: str | None, folder: str | None, by_split: Mapping[str, Sequence[str]] | None
    ) -> Resolved:
        """A folder or a hub dataset, which is listed once; or some files, whose format is in their names."""
        where = public_url(place)
        try:
            listing = self._list([place], None)
        except FileNotFoundError as error:
            if not place.startswith("hf://"):
                raise
            raise FileNotFoundError(f"{where} is no local folder, and the hub has no such dataset. {error}") from None
        paths = {source.path: source for source in listing.sources}
        is_saved = any(path.endswith(STATE) for path in paths) and any(path.endswith(".arrow") for path in paths)
        if is_saved and by_split is None and not place.startswith("hf://"):
            raise ValueError(f"{where} was written by save_to_disk. Open it with load_from_disk.")
        card = paths.pop("README.md", None)
        config = read_config(card, name, where) if by_split is None and folder is None else None
        if config is not None:
            by_split, folder = config.data_files, config.data_dir
        sources = list(paths.values())
        if by_split is not None:
            splits = {
                split: [each for pattern in patterns for each in matching(sources, _within(folder, pattern), where)]
                for split, patterns in by_split.items()
            }
            kind = format_of([source for each in splits.values() for source in each], where)
            splits = {split: _of_format(each, kind) for split, each in splits.items()}
        else:
            if folder:
                prefix = f"{posixpath.normpath(folder)}/"
                sources = [
                    each._replace(path=each.path.removeprefix(prefix)) for each in matching(sources, folder, where)
                ]
            kind = format_of(sources, where)
            sources = _of_format(sources, kind)
            is_folder = sources[0].file.url.startswith(f"{full_name(place)}/")
            splits = (
                infer_splits(sources, self.wants_all, issubclass(kind, FileFolder)) if is_folder else {"train": sources}
            )
        listings = {
            split: listing.narrowed_to(each)._replace(patterns=[place, name or "", split])
            for split, each in splits.items()
        }
        return Resolved(
            self._format(kind, {**_recorded_options(listings, kind), **(config.options if config else {})}),
            listings,
            config.labels if config else {},
        )

    def _format(self, kind: type[FileFormat], defaults: Mapping[str, Any]) -> FileFormat:
        options = {
            key: value for key, value in {**defaults, **self.format_options}.items() if key not in _WITHOUT_EFFECT
        }
        known = [each.name for each in fields(kind)]  # type: ignore[arg-type]
        if unknown := [key for key in options if key not in known]:
            raise TypeError(f"The format {kind.name!r} has no option {unknown[0]!r}. Its options are {known}.")
        return kind(**options)


def _recorded_options(splits: Mapping[str, Listing], kind: type[FileFormat]) -> Mapping[str, Any]:
    """By our writer, if all splits have the same and the files are read in their own format."""
    first, *others = [listing.options for listing in splits.values()] or [{}]
    return first if all(hasattr(kind, name) for name in first) and others == [first] * len(others) else {}


def _of_format(sources: Sequence[Source], kind: type[FileFormat]) -> list[Source]:
    keeps_metadata = issubclass(kind, FileFolder)
    return [
        source
        for source in sources
        if (extension_of(source.file.url) in kind.extensions if kind.extensions else source.path != "README.md")
        or (keeps_metadata and is_metadata(source))
    ]


def _at_revision(url: str, revision: str | None) -> str:
    root = _HUB_ROOT.match(url)
    return f"{root[0]}@{quote(revision, safe='')}{url[root.end() :]}" if root and revision else url


def _place_of(path: str) -> str:
    if "://" in path or os.path.exists(os.path.expanduser(path)) or has_magic(path):
        return path
    if _HUB_NAME.fullmatch(path) and not any(extension_of(path) in format_class(name).extensions for name in _FORMATS):
        return f"hf://datasets/{path}"
    raise FileNotFoundError(
        f"Cannot load {path!r}: it is no file or folder, no hub dataset such as 'owner/name', "
        f"and none of {list(_FORMATS)}."
    )


def _patterns_by_split(data_files: Files | Mapping[str, Files], revision: str | None) -> dict[str, list[str]]:
    by_split = data_files if isinstance(data_files, Mapping) else {"train": data_files}
    return {
        str(split): [
            _at_revision(os.fspath(each), revision)
            for each in ([files] if isinstance(files, str | os.PathLike) else files)
        ]
        for split, files in by_split.items()
    }


def _within(folder: str | None, pattern: str) -> str:
    if folder is None and not pattern:
        raise ValueError("data_files is empty.")
    return pattern if folder is None or "://" in pattern else os.path.join(folder, pattern)
