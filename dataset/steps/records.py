"""On a worker: the keys of a step's blocks, and what the cache has of each."""

from collections.abc import Mapping
from contextlib import suppress
from functools import cache
from itertools import pairwise

import pyarrow as pa

from oncemap.cache.digest import key_of
from oncemap.cache.inputs import Entry, Variant
from oncemap.cache.store import MissingObjectError
from oncemap.prefetch import columns_of
from oncemap.reader import Reader
from oncemap.refs import Ref, Stored, digest_column, digest_stretches
from oncemap.settings import Settings
from oncemap.steps.change import Edit
from oncemap.steps.pieces import Partial, Piece, Record, Split
from oncemap.steps.spares import Group, Spares, Stretch, cut_out
from oncemap.steps.step import Step
from oncemap.values.media import decoder_versions
from oncemap.values.packing import pickles_allowed
from oncemap.values.types import pack_type


class Records:
    def __init__(self, step: Step, settings: Settings, spares: Spares | None) -> None:
        self._step, self._key, self._settings, self._spares = step, step.key, settings, spares
        self._cache = settings.cache
        self.expects_misses = False  # Then what would only spare work on a hit is not asked for.

    def entry(self, block_key: str, start: int, stop: int) -> Entry[Record]:
        return Entry(self._cache, "blocks", key_of(block_key, start, stop), Record)

    def recall(self, entry: Entry[Record]) -> Variant[Record] | None:
        return entry.recall(self._is_whole) if self._step.reads_records else None

    def _is_whole(self, record: Record) -> bool:
        edit = record.edit if isinstance(record, Partial) else record
        return isinstance(edit, Split) or self._cache.has_objects([made.digest for made in edit.objects()])

    def block_key(self, piece: Piece, reader: Reader) -> str:
        digests = {
            name: ref.object.digest
            for name, ref in piece.columns.items()
            if isinstance(ref, Stored) and ref.object.packed_type == pack_type(piece.kinds[name])
        }
        if unknown := {name: ref for name, ref in piece.columns.items() if name not in digests}:
            digests |= zip(unknown, self._content_digests(unknown, piece.kinds, reader), strict=True)
        columns = [(name, digests[name]) for name in piece.columns]
        extras = [*decoder_versions(piece.kinds.values()), *filter(None, [piece.seams])]
        return key_of(self._key, columns, piece.stop, piece.offset if self._step.is_positional else None, *extras)

    def _content_digests(self, refs: Mapping[str, Ref], kinds: Mapping[str, pa.DataType], reader: Reader) -> list[str]:
        """Digests of values, so that a copied or rewritten source is known. A record spares the next read."""
        key = key_of([(ref.identity, pack_type(kinds[name])) for name, ref in refs.items()])
        is_worth_asking = self._step.reads_records and not self.expects_misses
        digests = self._cache.get_record("sources", key, list[str]) if is_worth_asking else None
        if digests is None:
            digests = list(map(digest_column, columns_of(refs, kinds, reader).values()))
            if self._step.writes_records:
                self._cache.put_hint("sources", key, digests)
        return digests

    def marks(self, piece: Piece, key: str, reader: Reader) -> list[str] | None:
        """Of the files of a group that the spares do not know yet."""
        spares, seams = self._spares, piece.seams
        if spares is None or seams is None or piece.block_key or key in spares.groups:
            return None
        if self._step.transform.batch_size and not seams.stop_batches:
            return None
        arrays, versions = columns_of(piece.columns, piece.kinds, reader), decoder_versions(piece.kinds.values())
        bounds = list(pairwise([0, *piece.file_ends]))
        digests = [[(name, digest) for digest in digest_stretches(array, bounds)] for name, array in arrays.items()]
        return [
            key_of(self._key, columns, stop - start, None, *versions)
            for (start, stop), *columns in zip(bounds, *digests, strict=True)
        ]

    def from_spares(self, piece: Piece, key: str, marks: list[str], entry: Entry[Record]) -> Variant[Record] | None:
        assert self._spares is not None
        ends = piece.file_ends

        @cache
        def alone(at: int) -> Group | None:
            # In a bucket each look is a request, so one file stands for the others.
            if self._cache.is_remote and at != len(ends) // 2 and alone(len(ends) // 2) is None:
                return None
            return self._whole_record(marks[at], 0, ends[at] - (ends[at - 1] if at else 0))

        return self._cut_around(list(self._spares.stretches(marks, ends, alone)), piece, key, entry)

    def from_partial(
        self, found: Variant[Record], piece: Piece, key: str, entry: Entry[Record]
    ) -> Variant[Record] | None:
        assert isinstance(found.value, Partial)
        stretches = [
            Stretch(piece.start + each.start, found.value.edit, each.first, each.last, each.outputs, found.inputs)
            for each in found.value.settled
        ]
        return self._cut_around(stretches, piece, key, entry)

    def _cut_around(
        self, stretches: list[Stretch], piece: Piece, key: str, entry: Entry[Record]
    ) -> Variant[Record] | None:
        """Records the rows that need no call as finished pieces, and the piece as cut at their bounds."""
        bounds, record = {piece.start, piece.stop}, None
        for stretch in stretches:
            with suppress(MissingObjectError), pickles_allowed(self._settings.allow_pickle):
                record = Variant[Record](stretch.inputs, cut_out(stretch, self._cache))
                self.entry(key, stretch.start, stretch.stop).remember(record.value, record.inputs)
                bounds |= {stretch.start, stretch.stop}
        if len(bounds) > 2:
            record = Variant([], Split(sorted(bounds)))
            entry.remember(record.value)
        return record

    def _whole_record(self, key: str, start: int, stop: int) -> Group | None:
        found = self.recall(self.entry(key, start, stop))
        if found is None or isinstance(found.value, Partial):
            return None
        if isinstance(found.value, Edit):
            return Group([key], [stop], [found.value], found.inputs)
        parts = [part for bounds in pairwise(found.value.bounds) if (part := self._whole_record(key, *bounds))]
        edits, inputs = [e for part in parts for e in part.edits], [item for part in parts for item in part.inputs]
        return Group([key], [stop], edits, inputs) if len(parts) + 1 == len(found.value.bounds) else None
