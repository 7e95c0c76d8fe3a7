"""TFRecord files of tf.train.Example messages, or of any bytes. Every checksum is verified."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count
from typing import Any

import pyarrow as pa

from oncemap.sources import streams
from oncemap.sources.chunks import Chunk, LineError, Record, in_chunks
from oncemap.sources.format import Conversion, Reading, Source
from oncemap.sources.parsing import Parser
from oncemap.tfrecords import FOOTER, HEADER, checksum, example_class
from oncemap.values.buffers import to_numpy, with_gaps
from oncemap.values.convert import conform, list_lengths
from oncemap.values.types import is_list, is_text

_SINGLE = 1  # Every row has one value, or lacks the feature.
_BYTES, _FLOAT, _INTEGER = 2, 4, 8
_ITEMS = {_BYTES: pa.binary(), _FLOAT: pa.float64(), _INTEGER: pa.int64()}


@dataclass(frozen=True)
class _Values:
    kind: pa.DataType

    def __call__(self, array: pa.Array) -> pa.Array:
        if is_list(self.kind) or not is_list(array.type):
            return conform(array, self.kind)
        return conform(with_gaps(array.flatten(), to_numpy(array.is_valid())), self.kind)


@dataclass(frozen=True, kw_only=True)
class TfRecord(Parser):
    raw: bool = False

    name = "tfrecord"
    extensions = (".tfrecord", ".tfrecords", ".tfrec")
    unit = "record"
    settles_types = True

    def chunks(self, stream: Any, source: Source) -> Iterator[Chunk]:
        return in_chunks(self._records(stream), self.skips)

    def _records(self, stream: Any) -> Iterator[Record | LineError]:
        for number in count():
            if not (header := stream.read(HEADER.size)):
                return
            if len(header) < HEADER.size:
                raise LineError(number, "the file ends within a record.")
            length, expected = HEADER.unpack(header)
            if checksum(header[:8]) != expected:
                hint = " If the file is compressed, pass compression='gzip' or 'zlib'." * (number == 0)
                raise LineError(number, f"the checksum of the record's length is wrong.{hint}")
            if length > streams.MAX_RECORD_BYTES:
                raise LineError(number, streams.past_the_limit("the record"))
            data, footer = stream.read(length), stream.read(FOOTER.size)
            if len(footer) < FOOTER.size:
                raise LineError(number, "the file ends within a record.")
            if (checksum(data),) != FOOTER.unpack(footer):
                yield LineError(number, "the checksum of the record's data is wrong.")
            elif (row := {"record": data} if self.raw else _example(data)) is None:
                yield LineError(number, "this is no tf.train.Example. Pass raw=True to get the records as bytes.")
            else:
                yield Record(number, row, length + HEADER.size)

    def reading(self, array: pa.Array) -> Reading:
        if not is_list(array.type):
            return Reading(_SINGLE | _BYTES | _FLOAT | _INTEGER if pa.types.is_null(array.type) else 0)
        item = array.type.value_type
        fits = sum(flag for flag, kind in _ITEMS.items() if item in (kind, pa.null()))
        return Reading(fits | _SINGLE * bool((list_lengths(array.drop_null()) == 1).all()), fits * (item != pa.null()))

    def conversion(self, name: str, reading: Reading, declared: pa.DataType | None) -> Conversion | None:
        """A scalar and a list of one value are written alike, and so are text and bytes."""
        item = next((kind for flag, kind in _ITEMS.items() if reading.fits & reading.seen & flag), None)
        if item is None:
            return None
        wants_list = declared is not None and is_list(declared)
        if item == pa.binary() and declared is not None and is_text(declared.value_type if wants_list else declared):
            item = pa.string()
        item = pa.float32() if item == pa.float64() else item
        return _Values(item if reading.fits & _SINGLE and not wants_list else pa.list_(item))


def _example(data: bytes) -> dict[str, Any] | None:
    from google.protobuf.message import DecodeError
    from google.protobuf.unknown_fields import UnknownFieldSet

    try:
        example = example_class().FromString(data)
    except DecodeError:
        return None
    # Such as the feature lists of a SequenceExample, which would be lost.
    if len(UnknownFieldSet(example)):
        return None
    row = {}
    for entry in example.features.feature:
        kind = entry.value.WhichOneof("kind")
        row[entry.key] = kind and getattr(entry.value, kind).value[:]
    # Writers put the features in any order.
    return dict(sorted(row.items()))
