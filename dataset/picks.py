"""Reading a column by position: each row is traced to the reference that holds it, which is then asked once."""

import os
from collections.abc import Iterable, Sequence

import numpy as np
import pyarrow as pa

from oncemap.prefetch import Needs, prefetched
from oncemap.reader import Reader
from oncemap.refs import Indices, Pick, Ref
from oncemap.values.taking import gathered, in_chunks

_SCATTER = 0x9E3779B1  # takes neighbouring process ids far apart


def trace(level: Sequence[Pick], reader: Reader, kind: pa.DataType) -> list[Pick]:
    found = []
    while level:
        # The blocks of a shuffled dataset all lead to one source.
        by_source: dict[int, list[Pick]] = {}
        for pick in level:
            if not (sources := pick.ref.sources_of(pick, reader, kind)):
                found.append(pick)
            for source in sources:
                by_source.setdefault(id(source.ref), []).append(source)
        level = list(map(_merged, by_source.values()))
    return found


def _merged(picks: Sequence[Pick]) -> Pick:
    refs, positions, slots = zip(*picks, strict=True)
    return picks[0] if len(picks) == 1 else Pick(refs[0], np.concatenate(positions), np.concatenate(slots))


def read_picks(picks: Sequence[Pick], reader: Reader, kind: pa.DataType) -> pa.ChunkedArray:
    # The workers of a shuffle all need every block. Each begins at another, and so finds copies that the others made.
    first = os.getpid() * _SCATTER % 2**32 * len(picks) >> 32
    turns: Iterable[int] = [*range(first, len(picks)), *range(first)]
    if len(picks) > 1:
        turns = prefetched(turns, lambda at: Needs.of([picks[at].ref], reader))
    found = {}
    for at in turns:
        column, within = picks[at].ref.holding(reader, kind, picks[at].positions)
        found[at] = in_chunks(column.chunks, within, picks[at].slots)
    wanted = [each for at in range(len(picks)) for each in found[at]]
    return pa.chunked_array(gathered(wanted) if wanted else [], kind)


def read_at(ref: Ref, reader: Reader, kind: pa.DataType, positions: Indices) -> pa.ChunkedArray:
    picks = [Pick(ref, positions, np.arange(len(positions)))] if len(positions) else []
    return read_picks(trace(picks, reader, kind), reader, kind)
