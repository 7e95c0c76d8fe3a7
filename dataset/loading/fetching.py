"""Brings blocks onto this machine's disk, several at once, before their rows are taken."""

import threading
from collections.abc import Sequence
from concurrent.futures import Executor, Future, wait

import numpy as np

from oncemap.copies import InTier, Mapped
from oncemap.prefetch import fetching
from oncemap.reader import Reader
from oncemap.refs import Indices, Pick, Ref, Stored
from oncemap.rows import Rows

_PROBES = 1024  # rows of a block that are traced to find its parts


class Fetcher:
    """It raises nothing: what it could not fetch fails again, and is reported, when it is read."""

    def __init__(self, rows: Rows, names: Sequence[str], pool: Executor) -> None:
        self.rows, self._names, self._pool = rows, names, pool
        self._blocks: dict[int, Future[None]] = {}
        self._locks: dict[Ref, threading.Lock] = {}
        self._fetched: set[Ref] = set()

    def fetch(self, needed: Indices, later: Indices) -> None:
        """Waits for the blocks of the needed rows, and then starts on those of the later ones."""
        wait(self._started(needed))
        self._started(later)

    def _started(self, rows: Indices) -> list[Future[None]]:
        numbers = np.unique(np.searchsorted(self.rows.content.offset_array, rows, "right") - 1).tolist()
        for number in numbers:
            if number not in self._blocks:
                self._blocks[number] = self._pool.submit(self._fetch_block, number)
        return [self._blocks[number] for number in numbers]

    def _fetch_block(self, number: int) -> None:
        content = self.rows.content
        block, reader = content.blocks[number], Reader(content.caches)
        probes = np.arange(0, block.num_rows, block.num_rows // _PROBES + 1)
        parts = [
            (pick.ref, kind)
            for name, kind in ((name, content.kinds[name]) for name in self._names)
            for pick in self.rows.traced([Pick(block.columns[name], probes, probes)], reader, kind)
        ]
        missing = (
            part.children[0] if isinstance(part, InTier) and not part.is_made(reader, kind) else part
            for part, kind in parts
            if content.is_remote and part not in self._fetched
        )
        with fetching(missing, reader):
            for part, kind in parts:
                # Blocks that were cut from one, or shuffled, share their parts.
                with self._locks.setdefault(part, threading.Lock()):
                    if part not in self._fetched:
                        self._fetched.add(part)
                        _bring(part, reader, kind)


def _bring(part: Ref, reader: Reader, kind: object) -> None:
    if isinstance(part, InTier | Mapped):
        part.view(reader, kind)
        return
    for stored in part.walk():
        if isinstance(stored, Stored) and not stored.holds_data:
            reader.prefetched(stored) or reader.get_object(stored.identity)
