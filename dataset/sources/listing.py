"""From paths, folders, globs and URLs to files."""

import os
import re
from collections.abc import Mapping, Sequence
from typing import Any

from oncemap.cache.storage import locate, public_url
from oncemap.cache.watch import note_listing
from oncemap.sources.format import Source
from oncemap.sources.lines import compression_of

_UP_TO_WILDCARD = re.compile(r"[^*?\[]*/")


def extension_of(url: str) -> str:
    """Without that of the compression."""
    stem = os.path.splitext(url)[0] if compression_of(url) else url
    return os.path.splitext(stem)[1].lower()


def list_sources(patterns: Sequence[str], extensions: Sequence[str], options: Mapping[str, Any]) -> list[Source]:
    """In the order of the patterns, and by name within each. A folder gives its files with these extensions."""
    sources = []
    for pattern in patterns:
        storage, url = locate(pattern, options)
        note_listing(public_url(url))
        files = storage.find(url)
        if any(file.url != url for file in files):
            is_folder = files[0].url.startswith(f"{url}/")
            fixed = f"{url}/" if is_folder else _UP_TO_WILDCARD.match(url)[0]  # type: ignore[index]
            files = [
                file
                for file in files
                if not _is_hidden(file.url.removeprefix(fixed), url.removeprefix(fixed) * (not is_folder))
                and (not is_folder or extension_of(file.url) in extensions)
            ]
        if not files:
            raise FileNotFoundError(f"No data file was found at {public_url(url)}.")
        sources += [Source(storage, file) for file in files]
    return sources


def _is_hidden(relative: str, pattern: str) -> bool:
    """Drafts and markers such as `.part.tmp`, `_SUCCESS` and `_temporary/`, unless the pattern spells them out."""
    asked = tuple(part[0] for part in pattern.split("/") if part.startswith((".", "_")))
    return any(
        part.startswith((".", "__", "_SUCCESS", "_temporary", "_metadata", "_common_metadata", "_delta_log"))
        and not part.startswith(asked)
        for part in relative.split("/")
    )
