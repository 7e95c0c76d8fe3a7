"""From paths, folders, globs and URLs to files."""

import os
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import lru_cache, partial
from itertools import groupby
from typing import Any, NamedTuple

import pyarrow as pa

from oncemap.cache.storage import FileVersion, Storage, full_name, locate, public_url, spelt_as
from oncemap.cache.store import Cache
from oncemap.cache.watch import note_listing
from oncemap.combine import common_schema
from oncemap.marker import MARKER, Marker, mark_in, possible_roots, read_marker
from oncemap.sources.format import MalformedFileError, Source
from oncemap.sources.streams import extension_of, without_query
from oncemap.values.features import own_schema
from oncemap.values.types import unpack_schema

_UP_TO_WILDCARD = re.compile(r"[^*?\[]*/")
_IN_FOLDERS = re.compile(r"/[^/]*(\*\*|[*?\[].*/).*")  # from the first wildcard that stands for folders
_HIDDEN = (".", "__", "_SUCCESS", "_temporary", "_metadata", "_common_metadata", "_delta_log")
_MAY_BE_HIDDEN = re.compile(r"(?:^|/)[._]")
_NO_DATA = ("README.md", "dataset_info.json", "dataset_infos.json", "dataset_dict.json")
_MAX_LISTINGS = 5

Options = Callable[[str], Mapping[str, Any]]  # for a URL


class Listing(NamedTuple):
    sources: Sequence[Source]
    patterns: Sequence[str]  # that they were listed by
    declared: pa.Schema = pa.schema([])  # the types that our writer recorded, or that the user asks for
    options: Mapping[str, Any] = {}  # that our writer recorded for the reader
    others: Sequence[Source] = ()  # all that were listed, where these are one split of them
    markers: Mapping[str, Marker] = {}  # of our own outputs among those, by folder

    def reads_back(self, folder: str) -> bool:
        """Whether a whole tree was listed, and has an output of ours in that folder beside other data."""
        folder = spelt_as(self.sources[0].file.url, folder) if self.sources else folder
        outside = [source.file.url for source in self.sources if not source.file.url.startswith(f"{folder}/")]
        if folder not in self.markers or len(outside) in (0, len(self.sources)):
            return False
        # Reading all partitions to replace one is no accident.
        if all("=" in url.split("/")[-2] for url in (f"{folder}/", *outside)):
            return False
        trees = (_IN_FOLDERS.sub("", full_name(pattern)) for pattern in filter(None, self.patterns))
        return any(folder.startswith(f"{tree}/") for tree in trees)

    def narrowed_to(self, sources: Sequence[Source]) -> "Listing":
        """With what our writers recorded of these."""
        own = [
            (root, marker)
            for root, marker in sorted(self.markers.items())
            if marker.schema and any(source.file.url.startswith(f"{root}/") for source in sources)
        ]
        if not own:
            return self._replace(sources=sources)
        # It refuses labels that differ, whose numbers would be mixed up.
        common_schema((public_url(root), own_schema(unpack_schema(marker.schema))) for root, marker in own)
        first = own[0][1]
        # How to read one output's files says nothing of others beside them.
        is_alike = all(mark_in(s.file.url) for s in sources) and all(each.options == first.options for _, each in own)
        return self._replace(
            sources=sources, declared=unpack_schema(first.schema), options=first.options if is_alike else {}
        )


class IncompleteOutputError(MalformedFileError):
    """A folder's files are not all there."""


def list_sources(
    patterns: Sequence[str], extensions: Collection[str] | None, options: Options, cache: Cache
) -> Listing:
    """In the order of the patterns, and by name within each. Folders and zip files give those with `extensions`."""
    sources: list[Source] = []
    own: dict[str, Marker] = {}
    for _, alike in groupby(patterns, _kind_of_place):
        urls = list(map(full_name, alike))
        storage, _ = locate(urls[0], options(urls[0]))
        found, markers = _consistent(storage, urls)
        own |= markers
        # With several patterns, a path begins at the folder that they share.
        shared = _UP_TO_WILDCARD.match(os.path.commonprefix(list(map(without_query, urls))))[0]  # type: ignore[index]
        base = (
            f"{urls[0]}/" if len(urls) == 1 and any(file.url.startswith(f"{urls[0]}/") for file in found[0]) else shared
        )
        for url, files in zip(urls, found, strict=True):
            note_listing(url, has_options=bool(options(url)))
            sources += _chosen(storage, url, files, base, extensions) or _nothing_at(url, files, extensions)
    sources = _unzipped(sources, patterns, extensions, cache)
    return Listing(sources, patterns, others=sources, markers=own)


def _kind_of_place(pattern: str) -> str:
    return "/".join(pattern.split("/")[:3]) if "://" in pattern.removeprefix("file://") else ""


def _chosen(
    storage: Storage, url: str, files: list[FileVersion], base: str, extensions: Collection[str] | None
) -> list[Source]:
    if all(file.url == url for file in files):
        return [Source(storage, file, _path_of(url, base)) for file in files]
    is_folder = files[0].url.startswith(f"{url}/")
    fixed = f"{url}/" if is_folder else _UP_TO_WILDCARD.match(url)[0]  # type: ignore[index]
    pattern = url.removeprefix(fixed) * (not is_folder)
    return [
        Source(storage, file, _path_of(file.url, base))
        for file in files
        if _is_data(file.url.removeprefix(fixed), pattern, extensions if is_folder else None)
    ]


def _path_of(url: str, base: str) -> str:
    return public_url(without_query(url)).removeprefix(public_url(base))


def _is_data(path: str, pattern: str, extensions: Collection[str] | None) -> bool:
    """Not drafts and markers such as `.part.tmp`, `_SUCCESS` and `_temporary/`, unless the pattern spells them out."""
    if path.endswith(_NO_DATA) and (name := path.rpartition("/")[2]) in _NO_DATA and not pattern.endswith(name):
        # Whoever lists a whole folder for any kind of file looks for its card.
        return path == "README.md" and extensions is None and not pattern
    if _MAY_BE_HIDDEN.search(path):
        asked = tuple(part[0] for part in pattern.split("/") if part.startswith((".", "_")))
        parts = [part for part in path.split("/") if not (part.startswith("_") and "=" in part)]
        if any(part.startswith(_HIDDEN) and not part.startswith(asked) for part in parts):
            return False
    return extensions is None or extension_of(path) in (*extensions, ".zip")


def _nothing_at(url: str, files: list[FileVersion], extensions: Collection[str] | None) -> list[Source]:
    wanted = f" None of its {len(files):,} files ends in {', '.join(extensions)}." if files and extensions else ""
    raise FileNotFoundError(f"No data file was found at {public_url(url)}.{wanted}")


def _unzipped(
    sources: list[Source], patterns: Sequence[str], extensions: Collection[str] | None, cache: Cache
) -> list[Source]:
    archives = [source for source in sources if source.path[-4:].lower() == ".zip"]
    if not archives:
        return sources
    from oncemap.sources.archives import members_of

    unpacked, folders = {}, tuple(f"{full_name(pattern)}/" for pattern in patterns)
    for archive, members in zip(archives, members_of(archives, cache), strict=True):
        visible = [each for each in members if _is_data(each.path.removeprefix(archive.path), "", None)]
        # The lone member of an archive that the user names is what they mean, whatever its name.
        is_meant = len(visible) == 1 and not archive.file.url.startswith(folders)
        unpacked[archive.file] = [each for each in visible if is_meant or _is_data(each.path, "", extensions)]
    found = [each for source in sources for each in unpacked.get(source.file, [source])]
    return found or _nothing_at(archives[0].file.url, [each.file for each in members], extensions)


def _consistent(storage: Storage, urls: list[str]) -> tuple[list[list[FileVersion]], dict[str, Marker]]:
    """Of a folder that one of our writers is at work in, only the finished output."""
    earlier = None
    for _ in range(_MAX_LISTINGS):
        found = storage.find_each(urls)
        markers = _markers(storage, {file.url for files in found for file in files})
        if not markers:
            return found, markers
        counted = [[file for file in files if not _is_hidden(file.url, markers)] for files in found]
        missing = _missing(markers, {file.url for files in counted for file in files})
        # A listing is no snapshot. One that lacks files is right only if no marker changed while it was made.
        if not missing or markers == earlier:
            _check_whole(urls, counted, markers, missing)
            return counted, markers
        earlier = markers
    raise IncompleteOutputError(f"{public_url(urls[0])} keeps being replaced while it is listed.")


def _markers(storage: Storage, urls: set[str]) -> dict[str, Marker]:
    read = lru_cache(None)(partial(read_marker, storage))
    markers: dict[str, Marker] = {}
    for url in filter(mark_in, urls):
        # From the top, so that one read serves all the partitions. One of those may have been written by itself.
        for root in reversed(possible_roots(url)):
            if marker := read(root):
                markers[root], name = marker, url[len(root) + 1 :]
                if name in marker.files or marker.hides(name):
                    break
    return markers


def _missing(markers: Mapping[str, Marker], listed: set[str]) -> list[str]:
    """But for those of a partition that has been replaced by itself."""
    finished = {root for root, marker in markers.items() if marker.request}
    return [
        url
        for root, marker in markers.items()
        for name in marker.files
        if (url := f"{root}/{name}") not in listed
        and not any(len(inner) > len(root) and inner in finished for inner in possible_roots(url))
    ]


def _is_hidden(url: str, markers: Mapping[str, Marker]) -> bool:
    return any(markers[root].hides(url[len(root) + 1 :]) for root in possible_roots(url) if root in markers)


def _check_whole(
    urls: list[str], found: list[list[FileVersion]], markers: Mapping[str, Marker], missing: list[str]
) -> None:
    for root, marker in markers.items():
        is_new_partition = any(outer in markers for outer in possible_roots(f"{root}/")[1:])
        if marker.request or (is_new_partition and any(found)):
            continue
        if not any(file.url.startswith(f"{root}/") for files in found for file in files):
            raise IncompleteOutputError(
                f"A write to {public_url(root)} has not finished. Wait for it, or run it again if it was stopped."
            )
    # A glob may mean to choose some files, but a folder means all.
    if lost := [name for name in missing if any(name.startswith(f"{url}/") for url in urls)]:
        raise IncompleteOutputError(
            f"{public_url(lost[0])} is missing from its output. Write that again, or remove the {MARKER} "
            "in its folder to load the files that are left."
        )
