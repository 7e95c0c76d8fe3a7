"""Reading a column by position: each row is traced to the reference that holds it, which is then asked once."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from oncemap.prefetch import Needs, prefetched
from oncemap.reader import Reader
from oncemap.refs import Indices, Pick, Ref
from oncemap.values.taking import gathered, in_chunks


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
    wanted = []
    arriving = prefetched(picks, lambda pick: Needs.of([pick.ref], reader)) if len(picks) > 1 else picks
    for ref, positions, slots in arriving:
        column, within = ref.holding(reader, kind, positions)
        wanted += in_chunks(column.chunks, within, slots)
    return pa.chunked_array(gathered(wanted) if wanted else [], kind)


def read_at(ref: Ref, reader: Reader, kind: pa.DataType, positions: Indices) -> pa.ChunkedArray:
    picks = [Pick(ref, positions, np.arange(len(positions)))] if len(positions) else []
    return read_picks(trace(picks, reader, kind), reader, kind)
