"""From the blocks that were found in files to a dataset's: their types, their partitions' columns, and warnings."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from itertools import accumulate

import pyarrow as pa

from oncemap.blocks import Block, BlockList
from oncemap.cache.store import Cache
from oncemap.combine import with_columns
from oncemap.frames import warn
from oncemap.origin import describe_origin, seamed
from oncemap.reader import Reader
from oncemap.refs import Ref, Seams
from oncemap.sources.format import Conversion, FileFormat, Found, Reading
from oncemap.sources.listing import Listing
from oncemap.sources.partitions import Partitions
from oncemap.sources.storing import from_found
from oncemap.values.buffers import text_array
from oncemap.values.convert import conform_all
from oncemap.views import Repeated


class Converted(Ref):
    def __init__(self, stored: Ref, kind: pa.DataType, conversion: Conversion) -> None:
        self.children, self._kind, self._conversion = (stored,), kind, conversion
        self.num_rows, self.nbytes = stored.num_rows, stored.nbytes

    def _details(self) -> object:
        return repr(self._conversion)

    def read(self, reader: Reader, kind: pa.DataType) -> pa.ChunkedArray:
        return conform_all(reader.prefetched(self) or self._chunks(reader), kind)

    def slow_parts(self, reader: Reader) -> Iterable[Ref]:
        return () if reader.has(self) else self.children[0].slow_parts(reader) or (self,)

    def fetch(self, group: Sequence[Ref], reader: Reader) -> dict[str, list[pa.Array]]:
        return {self.identity: self._chunks(reader)}

    def _chunks(self, reader: Reader) -> list[pa.Array]:
        return list(map(self._conversion, self.children[0].read(reader, self._kind).chunks))


class Settler:
    """It remembers what it has seen, so that the types of a stream only ever widen."""

    def __init__(self, step: str, format: FileFormat, listing: Listing, cache: Cache) -> None:
        self._step, self._format, self._cache = step, format, cache
        self._declared = dict(zip(listing.declared.names, listing.declared.types, strict=True))
        self._partitions = Partitions(listing.sources, listing.declared)
        self._readings: dict[str, Reading] = {}
        self._warned: set[str] = set()

    def learn(self, found: Sequence[Found]) -> None:
        for name, reading in (item for each in found for item in each.readings.items()):
            self._readings[name] = self._readings.get(name, reading) & reading

    def content(self, found: Sequence[Found]) -> BlockList:
        self.learn(found)
        conversions = self._conversions()
        files = list(dict.fromkeys(source.file for each in found for source, _ in each.files))
        placed = [(each.files[0][0].url, self._finished(each, conversions)) for each in found]
        content = from_found(placed, self._cache, files)
        self._warn(found, conversions, content)
        return content

    def blocks(self, found: Sequence[Found], names: Sequence[str]) -> list[Block]:
        """Further ones, once `content` has seen all their types."""
        conversions = self._conversions()
        return [with_columns(block, names) for each in found if (block := self._finished(each, conversions).block)]

    def _conversions(self) -> dict[str, Conversion]:
        return {
            name: conversion
            for name, reading in self._readings.items()
            if (conversion := self._format.conversion(name, reading, self._declared.get(name)))
        }

    def _finished(self, found: Found, conversions: dict[str, Conversion]) -> Found:
        block = found.block or Block(0, {}, Repeated(pa.nulls(0), []))
        fields, columns = {field.name: field for field in found.schema}, dict(block.columns)
        for name in fields.keys() & conversions.keys():
            if fields[name].type != pa.null():
                columns[name] = Converted(columns[name], fields[name].type, conversions[name])
                fields[name] = pa.field(name, conversions[name].kind)
        sources, counts = zip(*found.files, strict=True)
        constants = self._partitions.values(sources)
        if self._format.url_column:
            constants[self._format.url_column] = text_array([source.url for source in sources])
        for name, values in constants.items():
            # A column in the file counts for more than its folder's name.
            if name not in fields:
                fields[name], columns[name] = pa.field(name, values.type), Repeated(values, counts)
        origin = seamed(block.origin, Seams(tuple(accumulate(counts)), not self._format.has_one_row_a_file))
        schema = pa.schema(fields.values()) if conversions or constants else found.schema
        return found._replace(schema=schema, block=Block(block.num_rows, columns, origin))

    def _warn(self, found: Sequence[Found], conversions: dict[str, Conversion], content: BlockList) -> None:
        if notes := [note for each in found for note in each.notes]:
            self._once("notes", notes[0] + f" So too in {len(notes) - 1:,} more." * (len(notes) > 1))
        if count := sum(len(each.skipped) for each in found if each.skipped):
            self._once("skipped", f"{self._step} skipped {count:,} malformed record{'s' * (count > 1)}. See ds.errors.")
        for name, reading in self._readings.items():
            if name not in conversions and self._format.doubt(name, reading, self._declared.get(name)):
                self._warn_of_text(name, found)
        spellings: dict[str, str] = {}
        for name in content.kinds:
            other = spellings.setdefault(name.casefold(), name)
            if other != name and not any({name, other} <= set(each.schema.names) for each in found):
                self._once(name, f"Some files have a column {other!r} and others {name!r}. They stay two columns.")

    def _warn_of_text(self, name: str, found: Sequence[Found]) -> None:
        for each in found:
            if each.block and name in each.readings and (odd := each.readings[name].odd):
                with suppress(OSError):
                    place = describe_origin(each.block.origin, odd[0], Reader([self._cache]))
                    self._once(
                        name,
                        f"The column {name!r} is text, not numbers, because {place} has {odd[1]!r}. Pass na_values=, "
                        f"decimal= or thousands= to read it as numbers, or dtype={{{name!r}: str}} to confirm.",
                    )
                return

    def _once(self, subject: str, message: str) -> None:
        if subject not in self._warned:
            self._warned.add(subject)
            warn(message)
