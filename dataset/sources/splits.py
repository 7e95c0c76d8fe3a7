"""Splits: inferred from the names of files, and chosen with expressions such as "train[:10%]+test"."""

import re
from collections.abc import Collection, Sequence
from typing import NamedTuple

from oncemap.frames import warn
from oncemap.sources.folders import is_metadata
from oncemap.sources.format import Source

_KEYWORDS = {
    "train": "train|training",
    "validation": "validation|valid|dev|val",
    "test": "test|testing|eval|evaluation",
}
_WORDS = {
    split: re.compile(rf"(?:^|[-._ 0-9/])(?:{words})(?:[-._ 0-9/]|$)", re.IGNORECASE)
    for split, words in _KEYWORDS.items()
}
_NO_SPLIT = "~other"  # It sorts last.
_SHARD = re.compile(r"data/(\w+(?:\.\w+)*)-\d{5}-of-\d{5}[^/]*\.[^/]+")
_PARTITION = re.compile(r"(?<![^/])(?!split=)[^/=]+=[^/]*/")  # Its value is data, and names no split.
_TERM = re.compile(r"\s*([^\s\[\]+]+)\s*(?:\[\s*(-?[\d_]+%?)?\s*:\s*(-?[\d_]+%?)?\s*\])?\s*")


def infer_splits(sources: Sequence[Source], wants_all: bool, has_metadata: bool) -> dict[str, list[Source]]:
    """As in `datasets`: by the names of shards, else of folders, else of files; else all is "train"."""
    files = [source for source in sources if not (has_metadata and is_metadata(source))] or list(sources)
    names = [[shard[1]] if (shard := _SHARD.fullmatch(source.path)) else [] for source in files]
    for part in (0, 2):
        if not any(names):
            texts = (_PARTITION.sub("", source.path).rpartition("/")[part] for source in files)
            names = [[split for split, words in _WORDS.items() if words.search(text)] for text in texts]
    if not any(names):
        return {"train": list(sources)}
    if wants_all:
        names = [splits or [_NO_SPLIT] for splits in names]
    if left := [source for source, splits in zip(files, names, strict=True) if not splits]:
        warn(
            f"{len(left):,} files are in no split and are left out, such as {left[0].url}. Pass data_files= to choose."
        )
    order = [*_KEYWORDS, *sorted({name for splits in names for name in splits})]
    by_split = {name: [s for s, splits in zip(files, names, strict=True) if name in splits] for name in order}
    metadata = [source for source in sources if is_metadata(source)] if len(files) < len(sources) else []
    return {name: chosen + _above(chosen, metadata) for name, chosen in by_split.items() if chosen}


def _above(files: Sequence[Source], metadata: Sequence[Source]) -> list[Source]:
    folders = {source.path.rpartition("/")[0] + "/" for source in files}
    return [each for each in metadata if any(f.startswith(each.path[: each.path.rfind("/") + 1]) for f in folders)]


class Term(NamedTuple):
    name: str
    start: str | None = None
    stop: str | None = None

    def bounds(self, num_rows: int) -> tuple[int, int]:
        def position(text: str | None) -> int | None:
            if text is None or not text.endswith("%"):
                return None if text is None else int(text)
            if abs(percent := int(text[:-1])) > 100:
                raise ValueError(f"A split cannot be cut at {text}.")
            rows = round(percent * num_rows / 100)
            return num_rows + rows if percent < 0 else rows

        start, stop, _ = slice(position(self.start), position(self.stop)).indices(num_rows)
        return start, max(start, stop)


def parse_split(expression: str, known: Collection[str]) -> list[Term]:
    if expression in known:
        return [Term(expression)]
    if expression == "all":
        return list(map(Term, known))
    terms = []
    for text in expression.split("+"):
        if not (match := _TERM.fullmatch(text)):
            raise ValueError(
                f"Cannot read the split {expression!r}. Write it like 'train', 'train[:10%]' or 'a[5:9]+b'."
            )
        if match[1] not in known:
            raise ValueError(f"There is no split {match[1]!r}. The splits are {list(known)}.")
        terms.append(Term(*match.groups()))
    return terms
