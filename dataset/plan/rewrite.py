"""`flatten_indices`: blocks that hold their own rows. On Ray, a shuffled dataset is exchanged between workers."""

import time
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from oncemap.blocks import BlockList
from oncemap.cache.store import Cache
from oncemap.cluster.choose import starts_on_ray
from oncemap.cluster.objects import ObjectStore
from oncemap.cluster.work import Placement
from oncemap.picks import read_at
from oncemap.plan.node import Made, Node
from oncemap.reader import Reader
from oncemap.refs import Indices, InMemory, Ref
from oncemap.settings import Settings
from oncemap.stats import StepStats
from oncemap.steps.change import Change, Edit, NewColumn, to_edit
from oncemap.steps.ledger import Ledger
from oncemap.steps.manifest import made_from, manifest_of
from oncemap.steps.op import StepOp, Work
from oncemap.steps.step import RunOptions
from oncemap.steps.tabular import Storing
from oncemap.values.buffers import as_array
from oncemap.views import Gather

# Of one task's input or output. The parts in between number inputs times outputs.
PART_BYTES = 128 << 20


class _Input(NamedTuple):
    columns: dict[str, Ref]
    rows: Indices  # that are wanted from it, in the order of their places in the result
    bounds: list[int]  # within those, of each output


class _Output(NamedTuple):
    order: Indices  # from the parts, one after another, to the result's order
    piece_rows: list[int]  # No piece spans blocks.


class Rewrite(StepOp):
    def __init__(self, options: RunOptions, settings: Settings, is_lazy: bool) -> None:
        super().__init__(Work(options=options, name=""), Storing(), settings, is_lazy)

    def on_picked_rows(self) -> None:
        """Storing the rows is all that it is for."""

    def run(self, parents: Sequence[Node], repairing: bool) -> Made:
        source, settings, step = parents[0].content, self._settings, self._step
        is_exchanged = starts_on_ray(Placement(settings.executor, settings.address)) and not step.options.keep_in_memory
        manifest = manifest_of(step, source, settings)
        if not is_exchanged or (gathered := _gathered(source)) is None or (not repairing and manifest.recall()):
            return super().run(parents, repairing)
        began = time.perf_counter()
        settings.cache.prepare()
        ledger = Ledger(settings.cache, manifest.key, step.name, parents[0].step_keys())
        with ledger.running():
            edits = _by_block(source, _exchange(source, *gathered, settings))
            manifest.remember(edits)
        written = sum(stored.nbytes for pieces in edits for edit in pieces for stored in edit.objects())
        stats = StepStats(step.name, 0, len(edits), 0, source.num_rows, written, time.perf_counter() - began, "ray")
        ledger.finish(replace(stats, rows=source.num_rows))
        return made_from(step, source, edits, {}, settings, stats)._replace(key=manifest.key)


def _gathered(content: BlockList) -> tuple[dict[str, Ref], Indices] | None:
    """The columns that the rows are picked from, and the index, if one index serves all columns."""
    sources: dict[str, Ref] = {}
    indices: list[Indices] = []
    for name in content.kinds:
        refs = [block.columns[name] for block in content.blocks]
        gathers = [ref for ref in refs if isinstance(ref, Gather) and ref.children == refs[0].children]
        if not gathers or len(gathers) < len(refs):
            return None
        sources[name] = gathers[0].children[0]
        indices = [*indices[:1], np.concatenate([ref.indices for ref in gathers])]
        if not np.array_equal(indices[0], indices[-1]):
            return None
    return (sources, indices[0]) if len({ref.num_rows for ref in sources.values()}) == 1 else None


def _cuts(sizes: Sequence[int]) -> list[int]:
    """Numbers of items, from 0 to all, between which there are about PART_BYTES."""
    part_of = np.cumsum([0, *sizes[:-1]]) // PART_BYTES
    return [*np.flatnonzero(np.diff(part_of, prepend=-1)).tolist(), len(sizes)]


def _exchange(content: BlockList, sources: dict[str, Ref], indices: Indices, settings: Settings) -> list[Edit]:
    widest = max(sources.values(), key=lambda ref: ref.nbytes)
    lengths = [part.num_rows for part in widest.segments()]
    row_bytes = sum(ref.nbytes for ref in sources.values()) / widest.num_rows
    input_bounds = np.cumsum([0, *lengths])[_cuts([int(rows * row_bytes) for rows in lengths])]
    output_bounds = np.array([*range(0, len(indices), max(1, int(PART_BYTES / (row_bytes + 1)))), len(indices)])
    piece_bounds = np.union1d(output_bounds, content.offsets)
    input_of = np.searchsorted(input_bounds, indices, "right") - 1
    by_input = np.argsort(input_of, kind="stable")
    inputs = []
    for number, places in enumerate(
        np.split(by_input, np.cumsum(np.bincount(input_of, minlength=len(input_bounds)))[:-2])
    ):
        start, stop = input_bounds[number : number + 2].tolist()
        if len(places):
            columns = {name: ref.slice(start, stop) for name, ref in sources.items()}
            inputs.append(_Input(columns, indices[places] - start, np.searchsorted(places, output_bounds).tolist()))
    outputs = [
        _Output(
            np.argsort(np.argsort(input_of[start:stop], kind="stable")),
            np.diff(
                piece_bounds[np.searchsorted(piece_bounds, start) : np.searchsorted(piece_bounds, stop) + 1]
            ).tolist(),
        )
        for start, stop in pairwise(output_bounds)
    ]
    split, merge = partial(_split, content.schema, content.caches), partial(_merge, settings.cache)
    return [edit for edits in ObjectStore(settings.address).exchange(split, inputs, merge, outputs) for edit in edits]


def _by_block(content: BlockList, edits: Sequence[Edit]) -> list[list[Edit]]:
    blocks: list[list[Edit]] = [[] for _ in content.blocks]
    for start, edit in zip(accumulate((edit.rows_in for edit in edits), initial=0), edits, strict=False):
        blocks[bisect_right(content.offsets, start) - 1].append(edit)
    return blocks


def _split(schema: pa.Schema, caches: tuple[Cache, ...], item: _Input) -> list[pa.Table]:
    reader = Reader(caches)
    columns = [InMemory(item.columns[field.name].read(reader, field.type)) for field in schema]
    return [
        pa.table(
            [
                read_at(ref, reader, field.type, item.rows[start:stop])
                for ref, field in zip(columns, schema, strict=True)
            ],
            schema,
        )
        for start, stop in pairwise(item.bounds)
    ]


def _merge(cache: Cache, output: _Output, *parts: pa.Table) -> list[Edit]:
    table, reader, edits = pa.concat_tables(parts), Reader(()), []
    for order in np.split(output.order, np.cumsum(output.piece_rows)[:-1]):
        columns = {
            name: NewColumn(as_array(read_at(InMemory(column), reader, column.type, order)), True)
            for name, column in zip(table.column_names, table.columns, strict=True)
        }
        edits.append(to_edit([Change(len(order), len(order), columns)], cache))
    return edits
