"""What each run did with the cache: a record for each of its steps. Listing, pruning and reports read them."""

import os
import sys
import threading
import time
from contextlib import suppress
from functools import cache
from typing import TYPE_CHECKING

from msgspec import Struct
from msgspec.structs import replace

from oncemap.cache.digest import key_of
from oncemap.cache.processes import Process, this_process
from oncemap.cache.storage.requests import impatiently
from oncemap.cache.store import Cache

if TYPE_CHECKING:
    from concurrent.futures import Executor

# A run on another machine that has been silent for this long has been killed.
_SILENT_SECONDS = 24 * 3600.0


class Run(Struct, frozen=True):
    id: str
    script: str  # its name alone, since arguments may hold secrets
    process: Process
    began: float


class Note(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """A step of a run. One without a key says that the run has ended."""

    run: Run
    at: float
    key: str = ""  # of the step's manifest, or of a lazy step
    name: str = ""
    parents: tuple[str, ...] = ()
    state: str = "finished"  # or "running" or "failed"
    verdict: str = ""  # what was reused, and why not the rest
    rows: int = 0
    rows_skipped: int = 0
    blocks: int = 0
    blocks_reused: int = 0
    bytes_written: int = 0
    seconds: float = 0
    retries: int = 0
    spans: tuple[tuple[str, float, float], ...] = ()  # a worker, when it began a task, and for how long
    objects: tuple[str, ...] = ()  # of a step that has no manifest
    columns: dict[str, str] = {}  # and the objects of some of its rows


def is_live(run: Run, notes: list[Note]) -> bool:
    """`notes` are its own."""
    is_silent = time.time() - max(note.at for note in notes) > _SILENT_SECONDS
    is_visible = run.process.machine == this_process().machine
    return all(note.key for note in notes) and not run.process.has_died(run.began) and (is_visible or not is_silent)


@cache
def _this_run(process_id: int) -> Run:
    script = os.path.basename(sys.argv[0] if sys.argv else "").encode(errors="replace").decode()
    return Run(os.urandom(6).hex(), script or "python", this_process(), time.time())


_used: dict[Cache, int] = {}  # by which process


def write_note(cache: Cache, **details: object) -> None:
    """It does not wait for a bucket."""
    note = replace(Note(run=_this_run(os.getpid()), at=time.time()), **details)
    if not _used:
        _note_the_end_at_exit()
    _used[cache] = os.getpid()
    if cache.storage.is_remote:
        with suppress(RuntimeError):  # The interpreter is ending.
            _writer(os.getpid()).submit(_store, cache, note)
    else:
        _store(cache, note)


def wait_for_notes() -> None:
    if any(used.storage.is_remote for used in list(_used)):
        with suppress(RuntimeError):
            _writer(os.getpid()).submit(int).result()


@cache
def _writer(process_id: int) -> "Executor":
    from concurrent.futures import ThreadPoolExecutor

    # One thread keeps them in order.
    return ThreadPoolExecutor(1, "oncemap-journal")


def _store(cache: Cache, note: Note) -> None:
    # A job that only reads may have no right to write, and needs no note to be right.
    with suppress(OSError), impatiently():
        cache.put_record("runs", key_of(note.run.id, note.key), note)


def _note_the_end_at_exit() -> None:
    # A bucket's client resolves names in a thread pool, and those have ended by the time that `atexit` calls.
    import concurrent.futures.thread  # noqa: F401

    with suppress(RuntimeError):
        threading._register_atexit(_note_the_end)  # type: ignore[attr-defined]


def _note_the_end() -> None:
    for used, process_id in list(_used.items()):
        # A cache that was removed meanwhile stays so.
        if process_id == os.getpid() and (used.storage.is_remote or os.path.isdir(used.root)):
            write_note(used)
    wait_for_notes()
