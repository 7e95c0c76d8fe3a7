"""Lays a step's edits over its input, to give the blocks and the schema of its result."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Protocol

import pyarrow as pa

from oncemap.blocks import Block, BlockList, join_blocks
from oncemap.elements import as_columns
from oncemap.origin import Derived, seamed
from oncemap.refs import Filtered, Nulls, Overlay, Ref, Seams, Stored, Widened, concat
from oncemap.steps.change import Edit, unstorable
from oncemap.values.features import ArrayND, ClassLabel, List, feature_of
from oncemap.values.narrow import Extent, narrowed
from oncemap.values.types import MixedTypesError, holds_json, public_type, unify_all, unpack_type

Edits = Sequence[Sequence[Edit]]  # for each block, those of its pieces
Shapes = Sequence[Edit] | None  # edits that decide the schema, where those at hand are only some of the step's


class Assembly(Protocol):
    def check(self, schema: pa.Schema, edit: Edit) -> None:
        """Raises as soon as it is plain that an edit cannot be used."""

    def assemble(self, source: BlockList, edits: Edits, shapes: Shapes = None) -> BlockList: ...


def _deciding(edits: Edits, shapes: Shapes) -> Sequence[Edit]:
    return [edit for pieces in edits for edit in pieces] if shapes is None else shapes


class FilterAssembly:
    def check(self, schema: pa.Schema, edit: Edit) -> None:
        pass

    def assemble(self, source: BlockList, edits: Edits, shapes: Shapes = None) -> BlockList:
        blocks = []
        for block, pieces in zip(source.blocks, edits, strict=True):
            if kept := sum(edit.rows_out for edit in pieces):
                thinned = filtered(block, concat([_mask_of(edit) for edit in pieces]), kept)
                if thinned is not block and (seams := _moved_seams(block, pieces)):
                    thinned = replace(thinned, origin=seamed(thinned.origin, seams))
                blocks.append(thinned)
        return source.with_blocks(blocks)


def _moved_seams(block: Block, pieces: Sequence[Edit]) -> Seams | None:
    seams = block.origin.seams
    if seams is None or (not seams.stop_batches and any(edit.is_resized for edit in pieces)):
        return None
    ends: list[int] = []
    rows_in = rows_out = 0
    for edit in pieces:
        ends += [rows_out + seam for _, seam in edit.seams]
        rows_in, rows_out = rows_in + edit.rows_in, rows_out + edit.rows_out
        ends += [rows_out] * (rows_in in seams.ends)
    return Seams(tuple(ends), seams.stop_batches)


def _derived(origin: Ref, edit: Edit) -> Ref:
    """Each new row is known to be from one file."""
    bounds = pairwise([(0, 0), *edit.seams, (edit.rows_in, edit.rows_out)])
    return concat(
        [Derived(origin.slice(at, at + 1), stop - start) for (at, start), (_, stop) in bounds if start < stop]
    )


def filtered(block: Block, mask: Ref, kept: int) -> Block:
    return block if kept == block.num_rows else block.with_each(kept, lambda ref: Filtered(ref, mask, kept))


class ElementAssembly(FilterAssembly):
    """Each result replaces its element."""

    def assemble(self, source: BlockList, edits: Edits, shapes: Shapes = None) -> BlockList:
        content = MapAssembly(try_original_type=False).assemble(source, edits, shapes)
        has_none = any(new.extent.has_nulls for edit in _deciding(edits, shapes) for new in edit.written.values())
        return content if has_none else as_columns(content)


class _AllTrue(Nulls):
    def read(self, reader: object, kind: pa.DataType) -> pa.ChunkedArray:
        return pa.chunked_array([pa.nulls(self.num_rows).is_null()])


def _mask_of(edit: Edit) -> Ref:
    # A filter drops the rows whose mask is null.
    return Stored(edit.mask) if edit.mask else _AllTrue(edit.rows_in) if edit.rows_out else Nulls(edit.rows_in)


@dataclass(frozen=True)
class MapAssembly:
    """These options are applied to the results, so changing them recomputes nothing."""

    remove_columns: Collection[str] = ()
    try_original_type: bool = True
    allows_json: bool = True
    disable_nullable: bool = False

    def check(self, schema: pa.Schema, edit: Edit) -> None:
        if edit.is_resized and not edit.is_table:
            gone = {*self.remove_columns, *edit.dropped}
            partial = [name for name, new in edit.written.items() if new.present and name not in gone]
            left = [name for name in schema.names if name not in gone | edit.written.keys() or name in partial]
            if left:
                raise ValueError(
                    f"A batched map changed the number of rows, so the columns {left} no longer fit. "
                    "Return them too, or list them in remove_columns."
                )

    def assemble(self, source: BlockList, edits: Edits, shapes: Shapes = None) -> BlockList:
        schema, blocks = source.schema, source.blocks
        flat = _deciding(edits, shapes)
        if flat and not any(edit.is_update for edit in flat):
            return source
        for edit in flat:
            self.check(schema, edit)
        fields = [self._field(name, schema, flat) for name in self._names(schema, flat)]
        retyped = {
            old.name: old.type for new in fields if (old := _field_named(schema, new.name)) and old.type != new.type
        }
        result = []
        for block, pieces in zip(blocks, edits, strict=True):
            if made := self._block(block, pieces, [field.name for field in fields], retyped):
                result.append(made)
        return source.with_blocks(result, pa.schema(fields))

    def _names(self, schema: pa.Schema, edits: Sequence[Edit]) -> list[str]:
        made = dict.fromkeys(name for edit in edits for name in edit.written)
        if any(edit.is_table for edit in edits):
            return list(made)
        returned = {name for edit in edits for name in edit.returned}
        removed = set(self.remove_columns) - returned
        updates = [edit for edit in edits if edit.is_update]
        if updates:
            removed |= set(updates[0].dropped).intersection(*(edit.dropped for edit in updates))
        return [name for name in dict.fromkeys(schema.names) | made if name not in removed]

    def _keeps_old_values(self, name: str, edit: Edit) -> bool:
        """In the rows for which the function gave none."""
        if edit.is_resized or edit.is_table or name in edit.dropped:
            return False
        return name not in self.remove_columns or (name in edit.returned and name not in edit.written)

    def _field(self, name: str, schema: pa.Schema, edits: Sequence[Edit]) -> pa.Field:
        old = _field_named(schema, name)
        written = [edit.written[name] for edit in edits if name in edit.written]
        extent = Extent.union(column.extent for column in written)
        field = old
        if written:
            kinds = [unpack_type(packed) for packed in dict.fromkeys(new.values.packed_type for new in written)]
            has_old_values = old is not None and any(
                self._keeps_old_values(name, edit) and (name not in edit.written or edit.written[name].present)
                for edit in edits
            )
            try:
                field = self._written_field(name, kinds, extent, old, has_old_values)
            except MixedTypesError as error:
                raise unstorable(name, error) from None
        assert field is not None
        if self.disable_nullable and extent.has_nulls:
            raise ValueError(f"The column {name!r} has a None, although disable_nullable is set.")
        return field.with_nullable(not self.disable_nullable or pa.types.is_null(field.type))

    def _written_field(
        self, name: str, kinds: list[pa.DataType], extent: Extent, old: pa.Field | None, has_old_values: bool
    ) -> pa.Field:
        kind = unify_all(kinds)
        if old is not None and self.try_original_type:
            kind = narrowed(kind, old.type, extent)
        if old is not None and has_old_values:
            kind = unify_all([old.type, kind])
        kind = public_type(kind, extent.has_huge_integers)
        if not self.allows_json and holds_json(kind) and not (old and holds_json(old.type)):
            raise MixedTypesError("its values have mixed types, and on_mixed_types is None")
        is_old_feature = old and kind == old.type and _admits(feature_of(old), extent)
        return old if is_old_feature else pa.field(name, kind)

    def _block(
        self, block: Block, pieces: Sequence[Edit], names: Sequence[str], retyped: dict[str, pa.DataType]
    ) -> Block | None:
        touched = {name for edit in pieces for name in (*edit.written, *edit.dropped, *self.remove_columns)}
        is_aligned = not any(edit.is_resized for edit in pieces)
        # Columns that the step left alone keep their reference, however the block was cut.
        whole = [n for n in names if is_aligned and n in block.columns and n not in touched and n not in retyped]
        changed = [name for name in names if name not in whole]
        parts, start = [], 0
        for edit in pieces:
            stop = start + edit.rows_in
            if edit.rows_out:
                columns = {name: self._ref(name, edit, block, start, retyped.get(name)) for name in changed}
                origin = block.origin.slice(start, stop)
                parts.append(Block(edit.rows_out, columns, _derived(origin, edit) if edit.is_resized else origin))
            start = stop
        if not parts:
            return None
        joined = join_blocks(parts)
        columns = {name: (block if name in whole else joined).columns[name] for name in names}
        if is_aligned:
            return Block(joined.num_rows, columns, block.origin)
        seams = _moved_seams(block, pieces)
        return Block(joined.num_rows, columns, seamed(joined.origin, seams) if seams else joined.origin)

    def _ref(self, name: str, edit: Edit, block: Block, start: int, old_type: pa.DataType | None) -> Ref:
        new = edit.written.get(name)
        if new is not None and new.present is None:
            return Stored(new.values)
        if name not in block.columns or not self._keeps_old_values(name, edit):
            return Nulls(edit.rows_out) if new is None else Stored(new.values)
        old = block.columns[name].slice(start, start + edit.rows_in)
        old = old if old_type is None else Widened(old, old_type)
        return old if new is None or new.present is None else Overlay(old, Stored(new.values), Stored(new.present))


def _field_named(schema: pa.Schema, name: str) -> pa.Field | None:
    position = schema.get_field_index(name)
    return None if position < 0 else schema.field(position)


def _admits(feature: object, extent: Extent) -> bool:
    if isinstance(feature, ClassLabel):
        return extent.low >= -1 and extent.high < feature.num_classes
    if isinstance(feature, ArrayND):
        return False  # The new arrays may have another shape.
    if isinstance(feature, dict):
        return all(_admits(member, extent) for member in feature.values())
    return _admits(feature.feature, extent) if isinstance(feature, List) else True
