"""Adding, dropping, renaming and casting columns."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Self

import numpy as np
import pyarrow as pa

from oncemap.api.core import Names, names_of
from oncemap.api.writing import Writing
from oncemap.plan import columns
from oncemap.plan.reshape import EachPart, Reshape
from oncemap.plan.zipping import side_by_side
from oncemap.sources.memory import columns_to_table, from_table
from oncemap.steps.op import Work
from oncemap.steps.step import RunOptions
from oncemap.steps.tabular import OPTIONS, Casting, Relabelling
from oncemap.values.features import ClassLabel, List, feature_of, field_for, field_from, schema_for
from oncemap.values.media import Audio, Image
from oncemap.values.types import is_stored_file


class ChangingColumns(Writing):
    """`new_fingerprint` and the cache arguments of `datasets` are accepted, and are not needed."""

    def select_columns(self, column_names: Names, new_fingerprint: str | None = None) -> Self:
        return self._transform(EachPart(partial(columns.select, names_of(column_names))))

    def remove_columns(self, column_names: Names, new_fingerprint: str | None = None) -> Self:
        return self._transform(EachPart(partial(columns.remove, names_of(column_names))))

    def rename_column(
        self, original_column_name: str, new_column_name: str, new_fingerprint: str | None = None
    ) -> Self:
        return self.rename_columns({original_column_name: new_column_name})

    def rename_columns(self, column_mapping: Mapping[str, str], new_fingerprint: str | None = None) -> Self:
        chosen = self._traits.format
        if chosen.columns is not None:
            chosen = replace(chosen, columns=tuple(column_mapping.get(name, name) for name in chosen.columns))
        return self._transform(EachPart(partial(columns.rename, dict(column_mapping))), format=chosen)

    def flatten(self, new_fingerprint: str | None = None, max_depth: int = 16) -> Self:
        """Turns each member of a struct into a column, named "struct.member"."""
        shown = self._traits.format.columns
        result = self._transform(EachPart(partial(columns.flatten, max_depth)))
        if shown is None:
            return result
        members = (
            name for name in result._names_in_first_block if f"{name}.".startswith(tuple(f"{each}." for each in shown))
        )
        return result._with(format=replace(self._traits.format, columns=tuple(members)))

    def add_column(self, name: str, column: Any, new_fingerprint: str | None = None, feature: Any = None) -> Self:
        """`column` is a list or an array, with a value for each row."""
        added = self._of(from_table(columns_to_table({name: column})))
        if feature is not None:
            added = added._cast(pa.schema([field_from(name, feature)]), True, RunOptions(keep_in_memory=True))
        chosen = self._traits.format
        if chosen.columns is not None:
            chosen = replace(chosen, columns=(*chosen.columns, name))
        return self._transform(Reshape(side_by_side), added, format=chosen)

    def cast(
        self,
        features: Any,
        batch_size: int | None = 1000,
        keep_in_memory: bool = False,
        load_from_cache_file: bool | None = None,
        cache_file_name: str | None = None,
        writer_batch_size: int | None = 1000,
        num_proc: int | None = None,
    ) -> Self:
        """Gives every column a new feature. A value that does not fit is an error; floats may be rounded."""
        target = schema_for(features)
        if not self._traits.is_lazy and set(target.names) != set(self.column_names):
            raise ValueError(f"The features have the columns {target.names}, but the dataset has {self.column_names}.")
        return self._cast(target, True, RunOptions(num_proc, None, keep_in_memory, load_from_cache_file is not False))

    def cast_column(self, column: str, feature: Any, new_fingerprint: str | None = None) -> Self:
        if not self._traits.is_lazy:
            self._content.require([column], "cast_column")
        return self._cast(pa.schema([field_from(column, feature)]), False, RunOptions())

    def class_encode_column(self, column: str, include_nulls: bool = False) -> Self:
        """Makes a column a ClassLabel. Its names are the distinct values as strings, sorted."""
        self._content.require([column], "class_encode_column")
        if pa.types.is_nested(self._content.exported().kinds[column]) or isinstance(self.features[column], ClassLabel):
            raise ValueError(f"Only plain values can be class-encoded, but {column!r} is {self.features[column]}.")
        distinct = [value.item() if isinstance(value, np.generic) else value for value in self.unique(column)]
        values = [value for value in distinct if include_nulls or value is not None]
        labels = ClassLabel(names=sorted(set(map(str, values))))
        return self._relabel(field_for(column, labels), [(value, labels.str2int(str(value))) for value in values])

    def align_labels_with_mapping(self, label2id: Mapping[str, int], label_column: str) -> Self:
        """Renumbers a ClassLabel column, or a list of them, to agree with a model's labels. Case is ignored."""
        self._content.require([label_column], "label_column")
        feature = self.features[label_column]
        old = feature.feature if isinstance(feature, List) else feature
        numbers = {name.lower(): number for name, number in label2id.items()}
        if not isinstance(old, ClassLabel) or not numbers.keys() >= {name.lower() for name in old.names}:
            raise ValueError(f"{label_column!r} must be a ClassLabel whose names are all in label2id, but is {old}.")
        if sorted(label2id.values()) != list(range(len(label2id))):
            raise ValueError(f"The numbers in label2id must be 0 to {len(label2id) - 1}, each once.")
        new = ClassLabel(names=sorted(label2id, key=label2id.__getitem__))
        renumbering = [*((at, numbers[name.lower()]) for at, name in enumerate(old.names)), (-1, -1)]
        return self._relabel(field_for(label_column, List(new) if isinstance(feature, List) else new), renumbering)

    def _relabel(self, field: pa.Field, numbers: Sequence[tuple[Any, int]]) -> Self:
        relabelling = Relabelling(pa.schema([field]), frozenset([field.name]), False, numbers)
        return self._transform(self._step(Work(options=OPTIONS, name=field.name), relabelling))

    def _cast(self, target: pa.Schema, is_complete: bool, options: RunOptions) -> Self:
        changing = target.names
        if not self._traits.is_lazy:
            old = self._content.schema
            changing = [
                field.name for field in target if field.name in old.names and _differ(old.field(field.name), field)
            ]
        casting = Casting(target, frozenset(changing), is_complete)
        if not changing:
            return self._then(EachPart(casting.arrange))
        options = replace(options, max_run_rows=OPTIONS.max_run_rows)
        return self._then(self._step(Work(options=options, name=", ".join(changing)), casting))


def _differ(old: pa.Field, new: pa.Field) -> bool:
    """Another way to decode the same bytes needs no copy of them."""
    is_media = isinstance(feature_of(new), Image | Audio)
    return feature_of(old) != feature_of(new) and not (is_media and is_stored_file(old.type))
