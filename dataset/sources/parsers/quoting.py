"""Where in CSV text a quoted value is open, and so a line end does not end a record."""

import re
import threading
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from oncemap.refs import Indices
from oncemap.sources.lines import matches
from oncemap.sources.parsers.dialect import Dialect


def positions(text: bytes, character: str | None) -> Indices:
    if character is None or character.encode() not in text:
        return np.empty(0, np.int64)
    return np.concatenate([np.flatnonzero(flags) + start for start, flags in matches(text, character)])


class _Quotes(NamedTuple):
    quotes: Indices
    is_regular: tuple[bool, bool]  # if the text begins outside quotes, and if inside


_latest = threading.local()


def find_quotes(text: bytes, dialect: Dialect) -> _Quotes:
    """Regular quotes each open a value, close one or are doubled. Then their count alone tells what is inside."""
    # A block is asked about three times.
    if getattr(_latest, "text", None) is not text or _latest.dialect != dialect:
        data, may_touch = np.frombuffer(text, np.uint8), np.zeros(256, bool)
        may_touch[list(f"\r\n{dialect.separator}{dialect.quote or ''}".encode())] = True
        quotes, is_plain = positions(text, dialect.quote), not (dialect.escape or dialect.skips_spaces)
        # At either end of the text, clipping looks at the quote itself.
        may_open, may_close = (may_touch[data.take(quotes + step, mode="clip")] for step in (-1, 1))
        outside, inside = (is_plain and bool(may_open[at::2].all() and may_close[1 - at :: 2].all()) for at in (0, 1))
        _latest.text, _latest.dialect, _latest.quotes = text, dialect, _Quotes(quotes, (outside, inside))
    found: _Quotes = _latest.quotes
    return found


@lru_cache(maxsize=64)
def _patterns(dialect: Dialect) -> tuple[Any, Any]:
    """For a quoted value, and for the rest of one. The group is its closing quote."""
    quote, separator, escape = (re.escape(each or "") for each in (dialect.quote, dialect.separator, dialect.escape))
    escaped = f"|{escape}." * bool(escape)
    rest = f"(?:[^{quote}{escape}]++|{quote}{quote}{escaped})*+({quote})?"
    value = f"(?<![^{separator}\\r\\n]){' *' * dialect.skips_spaces}{quote}{rest}"
    return re.compile(value.encode(), re.DOTALL), re.compile(rest.encode(), re.DOTALL)


def ends_inside(text: bytes, dialect: Dialect, begins_inside: bool = False) -> bool:
    if not dialect.quote or dialect.quote.encode() not in text:
        return begins_inside
    quotes, is_regular = find_quotes(text, dialect)
    if is_regular[begins_inside]:
        return bool((len(quotes) + begins_inside) % 2)
    value, rest = _patterns(dialect)
    last = rest.match(text) if begins_inside else None
    for last in value.finditer(text, last.end() if last else 0):  # noqa: B007, B020
        pass
    return last is not None and last[1] is None


def first_record(text: bytes, dialect: Dialect) -> int:
    """For lines from the middle of a file. Only one of the two states at their start fits the quotes, as a rule."""
    quotes, is_regular = find_quotes(text, dialect)
    if is_regular != (False, True):
        return 0
    ends = positions(text, "\n")
    outside = ends[np.searchsorted(quotes, ends) % 2 == 1]
    return int(outside[0]) + 1 if len(outside) else len(text)
