"""What a cache holds: its files, its steps with their sizes and last use, and its runs."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain
from typing import NamedTuple, TypeVar, cast, get_args

from oncemap.cache.digest import digest_bytes
from oncemap.cache.journal import Note, is_live, wait_for_notes
from oncemap.cache.pages import PAGE_NAME
from oncemap.cache.storage import FileVersion, public_url
from oncemap.cache.storage.requests import at_once
from oncemap.cache.store import RECORD_MAGIC, Cache, Shelf

T = TypeVar("T")
R = TypeVar("R")

# Nothing else is ever touched.
_OWN = re.compile(
    f"(objects|leases|{'|'.join(get_args(Shelf))})"
    r"/[0-9a-f]{2}/(\.)?([0-9a-f]{40})(?:\.arrow)?(?(2)\.[0-9a-f]{16}\.tmp)"
)
# In MessagePack, a string of 40 characters. So records of any kind and version tell what they need.
_DIGEST = re.compile(rb"\xd9\x28([0-9a-f]{40})")
_VERIFIED_AT_ONCE = 8


class Entry(NamedTuple):
    kind: str  # a shelf, "objects", "leases" or "drafts"
    name: str
    file: FileVersion


@dataclass
class StoredStep:
    key: str
    name: str = "(unnamed)"
    rows: int | None = None
    last_used: float = 0
    is_in_use: bool = False
    objects: set[str] = field(default_factory=set)


class Inventory:
    """One listing. Records are read as they are needed."""

    def __init__(self, cache: Cache) -> None:
        wait_for_notes()
        self.cache, storage = cache, cache.storage
        if storage.read(f"{cache.root}/FORMAT") != RECORD_MAGIC:
            raise FileNotFoundError(f"There is no oncemap cache at {public_url(cache.place)}.")
        self.entries = [
            Entry("drafts" if own[2] else own[1], own[3], file)
            for file in storage.find_all(cache.root)
            if (own := _OWN.fullmatch(file.url.removeprefix(f"{cache.root}/")))
        ]
        self.objects = {entry.name: entry.file for entry in self.of_kind("objects")}

    def of_kind(self, *kinds: str) -> list[Entry]:
        return [entry for entry in self.entries if entry.kind in kinds]

    def each(self, read: Callable[[T], R], items: Sequence[T]) -> list[R]:
        return at_once(read, items) if self.cache.storage.is_remote else list(map(read, items))

    def named_by(self, record: Entry) -> set[str]:
        """The digests in a record, of which some are those of objects."""
        body = self.cache.record_body(cast(Shelf, record.kind), record.name) or b""
        pages = [digest.decode() for digest in PAGE_NAME.findall(body)]
        contents = chain(
            [body], (self.cache.storage.read(self.objects[at].url) or b"" for at in pages if at in self.objects)
        )
        return {digest.decode() for content in contents for digest in _DIGEST.findall(content)}.union(pages)

    def size_of(self, digests: Iterable[str]) -> int:
        return sum(self.objects[digest].size for digest in digests)

    @cached_property
    def notes(self) -> dict[Entry, Note]:
        entries = self.of_kind("runs")
        notes = self.each(lambda entry: self.cache.get_record("runs", entry.name, Note), entries)
        return dict(sorted(((e, n) for e, n in zip(entries, notes, strict=True) if n), key=lambda each: each[1].at))

    @cached_property
    def runs(self) -> dict[str, list[Note]]:
        """By id, with the one that was active last at the end."""
        runs: dict[str, list[Note]] = {}
        for note in self.notes.values():
            runs[note.run.id] = [*runs.pop(note.run.id, []), note]
        return runs

    @cached_property
    def live_notes(self) -> list[Note]:
        return [note for notes in self.runs.values() if is_live(notes[0].run, notes) for note in notes]

    @cached_property
    def steps(self) -> list[StoredStep]:
        """The least recently used first."""
        manifests = self.of_kind("steps")
        steps = {
            entry.name: StoredStep(entry.name, last_used=entry.file.modified, objects=named)
            for entry, named in zip(manifests, self.each(self.named_by, manifests), strict=True)
        }
        for note in self.notes.values():
            if note.key in steps or not self.objects.keys().isdisjoint(note.objects):
                step = steps.setdefault(note.key, StoredStep(note.key))
                step.name, step.last_used = note.name, max(step.last_used, note.at)
                step.rows = note.rows if note.state == "finished" else step.rows
                step.objects.update(note.objects)
        in_use = {note.key for note in self.live_notes}
        # A step that is being computed reuses the blocks of earlier ones of its name.
        underway = {note.name for note in self.live_notes if note.state == "running"}
        for step in steps.values():
            step.objects &= self.objects.keys()
            step.is_in_use = step.key in in_use or step.name in underway
        return sorted(steps.values(), key=lambda step: step.last_used)

    @cached_property
    def users(self) -> Counter[str]:
        """How many steps have each object."""
        return Counter(digest for step in self.steps for digest in step.objects)

    def damaged(self) -> list[Entry]:
        """Reads everything."""

        def is_damaged(entry: Entry) -> bool:
            if entry.kind != "objects":
                is_whole = self.cache.record_body(cast(Shelf, entry.kind), entry.name) is not None
                return not is_whole and self.cache.storage.exists(entry.file.url)
            data = self.cache.storage.read(entry.file.url)
            return data is not None and digest_bytes(data) != entry.name

        entries = [entry for entry in self.entries if entry.kind not in ("leases", "drafts")]
        batches = (entries[at : at + _VERIFIED_AT_ONCE] for at in range(0, len(entries), _VERIFIED_AT_ONCE))
        return [
            entry for batch in batches for entry, bad in zip(batch, self.each(is_damaged, batch), strict=True) if bad
        ]
