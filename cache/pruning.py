"""Frees space in a cache, the least recently used first. What running jobs use stays.

A job that starts meanwhile may still lose an entry. It then makes that again.
"""

import math
import time
from collections import Counter
from typing import NamedTuple

from oncemap.cache.inventory import Entry, Inventory, StoredStep
from oncemap.cache.leases import LEASE_SECONDS

_CLOCK_SECONDS = 2.0  # by which a store's times may differ from a job's
_DEBRIS_SECONDS = 3600.0  # A draft that is this old belongs to a writer that died.


class Pruning(NamedTuple):
    steps: list[StoredStep]
    entries: list[Entry]
    bytes_left: int

    @property
    def bytes_freed(self) -> int:
        return sum(entry.file.size for entry in self.entries)


def plan_pruning(inventory: Inventory, max_age: float | None, max_bytes: int | None) -> Pruning:
    now = time.time()
    cutoff = -math.inf if max_age is None else now - max_age
    # A step's results belong to no manifest until it ends.
    underway = min((note.at for note in inventory.live_notes if note.state == "running"), default=math.inf)
    loose = [
        StoredStep("", last_used=file.modified, objects={digest}, is_in_use=file.modified > underway - _CLOCK_SECONDS)
        for digest, file in inventory.objects.items()
        if not inventory.users[digest]
    ]
    candidates = sorted([*inventory.steps, *loose], key=lambda step: step.last_used)
    users = Counter(digest for step in candidates for digest in step.objects)
    records = inventory.of_kind("blocks", "sources")
    records_of: dict[str, list[Entry]] = {}
    plain = []  # records that name no object
    for record, named in zip(records, inventory.each(inventory.named_by, records), strict=True):
        for digest in (held := named & inventory.objects.keys()):
            records_of.setdefault(digest, []).append(record)
        plain += [record] * (not held)
    manifests = {entry.name: entry for entry in inventory.of_kind("steps")}
    total = sum(entry.file.size for entry in inventory.entries)
    doomed: dict[Entry, None] = {}
    steps, freed = [], 0
    for step in (step for step in candidates if not step.is_in_use):
        if step.last_used >= cutoff and (max_bytes is None or total - freed <= max_bytes):
            break
        users.subtract(step.objects)
        unused = [digest for digest in step.objects if not users[digest]]
        entries = [
            *([manifests[step.key]] if step.key in manifests else []),
            *(record for digest in unused for record in records_of.get(digest, ())),
            *(Entry("objects", digest, inventory.objects[digest]) for digest in unused),
        ]
        freed += sum(entry.file.size for entry in set(entries) - doomed.keys())
        doomed |= dict.fromkeys(entries)
        steps += [step] * bool(step.key)
        cutoff = max(cutoff, step.last_used)
    if max_bytes is not None and total - freed > max_bytes:
        cutoff = now
    doomed |= dict.fromkeys(_leftovers(inventory, plain, min(cutoff, underway - _CLOCK_SECONDS), steps, now))
    return Pruning(steps, list(doomed), total - sum(entry.file.size for entry in doomed))


def _leftovers(
    inventory: Inventory, plain: list[Entry], cutoff: float, removed: list[StoredStep], now: float
) -> list[Entry]:
    """Small files that are no part of one step."""
    gone = {step.key for step in removed}
    kept = [step for step in inventory.steps if step.key not in gone]
    # Which step wrote such a record is not known, and one that stays may be older than its last use.
    made = {entry.name: entry.file.modified for entry in inventory.of_kind("steps")}
    before = min([cutoff, *(made.get(step.key, 0) - _DEBRIS_SECONDS for step in kept)])
    old = [entry for entry in (*plain, *inventory.of_kind("history")) if entry.file.modified <= before]
    latest = {note.key: note.run.id for note in inventory.notes.values()}
    needed = {latest.get(step.key) for step in kept} | {note.run.id for note in inventory.live_notes}
    old += [
        entry
        for entry, note in inventory.notes.items()
        if note.run.id not in needed and (note.key in gone or inventory.runs[note.run.id][-1].at <= cutoff)
        if note.key or all(each.key in gone or each.at <= cutoff for each in inventory.runs[note.run.id] if each.key)
    ]
    ages = {"drafts": _DEBRIS_SECONDS, "leases": 6 * LEASE_SECONDS}
    return old + [entry for entry in inventory.of_kind(*ages) if entry.file.modified < now - ages[entry.kind]]


def remove(inventory: Inventory, entries: list[Entry]) -> None:
    """Manifests and records go before their objects, so that a stopped pruning leaves none that is hollow."""
    for turn in range(3):
        urls = [entry.file.url for entry in entries if {"steps": 0, "objects": 2}.get(entry.kind, 1) == turn]
        inventory.each(inventory.cache.storage.remove, urls)
