"""Counts what a step does, for `stats()`, Ray's metrics and the cache's journal."""

import sys
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING, Protocol

from oncemap.cache.journal import write_note
from oncemap.cache.pages import Page
from oncemap.cache.store import Cache
from oncemap.cluster import metrics
from oncemap.cluster.timeline import Span
from oncemap.refs import Object
from oncemap.stats import StepStats

if TYPE_CHECKING:
    from oncemap.steps.pieces import Done


class Scheduled(Protocol):
    @property
    def executor_name(self) -> str: ...
    @property
    def retries(self) -> int: ...
    @property
    def spans(self) -> list[Span]: ...


class Ledger:
    def __init__(self, cache: Cache | None, key: str, name: str, parents: Sequence[str]) -> None:
        self._cache, self.key, self._name, self._parents = cache, key, name, tuple(parents)
        self._began = time.perf_counter()
        self.scheduler: Scheduled | None = None
        self.is_settled = True
        self._columns: dict[str, str] = {}
        self.computed_blocks: set[int] = set()
        self._rows_computed = self._bytes_written = self._rows_skipped = 0

    def count(self, block: int, done: "Done", is_reused: bool) -> None:
        self._columns = self._columns or {name: each.values.digest for name, each in done.edit.written.items()}
        if is_reused:
            return
        self.computed_blocks.add(block)
        self.is_settled &= done.is_settled
        written = sum(made.nbytes for made in done.edit.objects() if made.data is None)
        self.add(done.rows, written, len(done.skipped))

    def add(self, rows_computed: int, bytes_written: int, rows_skipped: int) -> None:
        self._rows_computed += rows_computed
        self._bytes_written += bytes_written
        self._rows_skipped += rows_skipped
        metrics.count(self._name, "rows_computed", rows_computed)
        metrics.count(self._name, "bytes_written", bytes_written)
        metrics.count(self._name, "rows_skipped", rows_skipped)

    def counted(self, stats: StepStats) -> StepStats:
        return replace(
            stats,
            blocks_reused=stats.blocks - len(self.computed_blocks),
            rows_computed=self._rows_computed,
            bytes_written=self._bytes_written,
            rows_skipped=self._rows_skipped,
            executor=self.scheduler.executor_name if self.scheduler else None,
        )

    @contextmanager
    def running(self) -> Iterator[None]:
        """Meanwhile, pruning leaves new entries alone."""
        self._note(state="running")
        try:
            yield
        except GeneratorExit:
            raise
        except BaseException as error:
            # Its message may hold the user's data.
            self._note(state="failed", verdict=f"failed with {type(error).__name__}", bytes_written=self._bytes_written)
            raise

    def finish(self, stats: StepStats, objects: Iterable[Object | Page] = ()) -> None:
        """`objects` are those of a step that has no manifest."""
        metrics.count(self._name, "blocks_reused", stats.blocks_reused)
        self._note(
            verdict=stats.explain().removeprefix(f"{stats.name}: "),
            rows=stats.rows,
            rows_skipped=stats.rows_skipped,
            blocks=stats.blocks,
            blocks_reused=stats.blocks_reused,
            bytes_written=stats.bytes_written,
            objects=tuple({made.digest for made in objects}),
            columns=self._columns,
        )

    def _note(self, **details: object) -> None:
        # A stream that an error left open is closed when Python can no longer open files.
        if self._cache is not None and not sys.is_finalizing():
            if self.scheduler is not None:
                details |= {"retries": self.scheduler.retries, "spans": tuple(self.scheduler.spans)}
            seconds = time.perf_counter() - self._began
            write_note(self._cache, key=self.key, name=self._name, parents=self._parents, seconds=seconds, **details)
