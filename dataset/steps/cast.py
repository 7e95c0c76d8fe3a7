"""The step that gives a dataset the features that a user declares."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import pyarrow as pa

from oncemap.blocks import Block, BlockList
from oncemap.lineage import Made, Recipe
from oncemap.refs import Nulls
from oncemap.settings import Settings
from oncemap.steps.assemble import Edits, MapAssembly
from oncemap.steps.calls import Applied, Context
from oncemap.steps.change import Change, NewColumn
from oncemap.steps.function import StudiedFunction
from oncemap.steps.runner import RunOptions, Step, manifest_of, run_step
from oncemap.values.cast import cast
from oncemap.values.features import feature_of

_RUN_ROWS = 16_384


@dataclass(frozen=True)
class _Casting:
    features: Mapping[str, Any]
    batch_size: int | None = None

    def apply(self, function: Any, arrays: Mapping[str, pa.ChunkedArray], count: int, context: Context) -> Applied:
        columns = {}
        for name, feature in self.features.items():
            try:
                columns[name] = NewColumn(cast(arrays[name].combine_chunks(), feature), True)
            except ValueError as error:
                if count > 1:
                    # The caller goes on from the middle, and so closes in on the row.
                    half = {name: array.slice(0, count // 2) for name, array in arrays.items()}
                    return self.apply(function, half, count // 2, context)
                return Applied(None, ValueError(f"Cannot cast the column {name!r} to {feature}: {error}"))
        return Applied(Change(count, count, columns))


def cast_recipe(target: pa.Schema, settings: Settings, options: RunOptions) -> Recipe:
    """Orders the columns as declared, fills absent ones with nulls, and rewrites those of another type."""

    def run(inputs: Sequence[BlockList], repairing: bool) -> Made:
        (source,) = inputs
        if undeclared := [name for name in source.schema.names if name not in target.names]:
            raise KeyError(f"The columns {undeclared} are not among the features, which are {target.names}.")
        changed = {
            old.name: feature_of(target.field(old.name))
            for old in source.schema
            if feature_of(old) != feature_of(target.field(old.name))
        }

        def arrange(blocks: Sequence[Block]) -> list[Block]:
            return [
                replace(block, columns={n: block.columns.get(n) or Nulls(block.num_rows) for n in target.names})
                for block in blocks
            ]

        def assemble(edits: Edits) -> tuple[pa.Schema, list[Block]]:
            return target, arrange(MapAssembly().assemble(source.schema, source.blocks, edits)[1])

        if not changed:
            return Made(replace(source, schema=target, blocks=arrange(source.blocks)))
        step = Step(
            "cast",
            StudiedFunction.none(", ".join(changed), settings),
            _Casting(changed),
            {"features": pa.schema([target.field(name) for name in changed]).serialize().to_pybytes()},
            list(changed),
            source.blocks,
            assemble,
            options=replace(options, max_run_rows=_RUN_ROWS, min_run_rows=_RUN_ROWS, reuse=True),
        )
        if repairing:
            manifest_of(step.key, source, settings).forget()
        return run_step(step, source, settings)

    return run
