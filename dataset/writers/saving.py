"""`save_to_disk`, in the layout of `datasets`: Arrow streams, dataset_info.json, and last state.json."""

import json
import math
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import IO, Any, NamedTuple

import pyarrow as pa

from oncemap.cache.storage import Storage, locate, public_url
from oncemap.formats import Format
from oncemap.plan.node import Node
from oncemap.settings import PathLike, Settings
from oncemap.sources.saved import INFO, SPLITS, STATE, VERSION, checked_name
from oncemap.values.features import ArrayND, Features, List
from oncemap.values.types import list_like
from oncemap.writers.encoders import write_arrow
from oncemap.writers.output import FileKind, Output, WriteOptions


def _with_array_types(field: pa.Field, feature: Any) -> pa.Field:
    """`datasets` insists on its extension type for an array of a fixed shape."""
    if isinstance(feature, ArrayND):
        name = f"datasets.features.features.{type(feature).__name__}ExtensionType"
        details = json.dumps([feature.shape, feature.dtype])
        return field.with_metadata({"ARROW:extension:name": name, "ARROW:extension:metadata": details})
    if isinstance(feature, List):
        return field.with_type(list_like(field.type, _with_array_types(field.type.value_field, feature.feature)))
    if isinstance(feature, dict):
        return field.with_type(pa.struct(map(_with_array_types, field.type, feature.values())))
    return field


def _encode(schema: pa.Schema, tables: Iterable[pa.Table], file: IO[bytes]) -> None:
    fields = map(_with_array_types, schema, Features.from_arrow_schema(schema).values())
    write_arrow(pa.schema(fields, schema.metadata), tables, file)


_ARROW = FileKind("save_to_disk", "data-{}.arrow", (".arrow",), _encode, ("arrow",))


class Saving(NamedTuple):
    """One dataset."""

    node: Node
    format: Format
    shard_bytes: int
    options: WriteOptions

    def prepare(self, folder: PathLike, settings: Settings) -> Output:
        content = self.node.content.exported()
        count = self.options.num_files or math.ceil(sum(block.nbytes for block in content.blocks) / self.shard_bytes)
        output = Output(self.node, folder, _ARROW, replace(self.options, num_files=max(1, count)), settings)
        output.check()
        _refuse_other_kind(output.storage, output.root, SPLITS)
        return output

    def written(self, folder: PathLike, settings: Settings) -> Output:
        def attempt() -> Output:
            (output := self.prepare(folder, settings)).write()
            return output

        return self.node.repairing(attempt)

    def state(self, output: Output) -> dict[str, Any]:
        chosen = self.format if self.format.transform is None else Format()
        try:
            options = json.loads(json.dumps(dict(chosen.options)))
        except TypeError:
            raise TypeError(f"The format's options {chosen.options} cannot be saved. Call with_format(None).") from None
        return {
            "_data_files": [{"filename": name} for name in output.files],
            "_fingerprint": output.request[:16],
            "_format_columns": chosen.columns,
            "_format_kwargs": options,
            "_format_type": chosen.type,
            "_output_all_columns": chosen.output_all_columns,
            "_split": None,
            "oncemap": {"version": VERSION},
        }

    def commit(self, output: Output) -> None:
        features = Features.from_arrow_schema(output.schema).to_dict()
        # Without features, `datasets` takes the types from the files.
        info = {"citation": "", "description": "", "homepage": "", "license": ""}
        state = self.state(output)
        output.commit()
        _write_json(
            output.storage,
            f"{output.root}/{INFO}",
            info | ({} if None in features.values() else {"features": features}),
        )
        _write_json(output.storage, f"{output.root}/{STATE}", state)


def save_one(saving: Saving, folder: PathLike, settings: Settings) -> None:
    output = saving.written(folder, settings)
    saving.commit(output)
    output.clean()


def save_splits(splits: Mapping[str, Saving], folder: PathLike, options: WriteOptions, settings: Settings) -> None:
    """All are written before any is replaced, since one may be made from the files of another."""
    storage, root = locate(folder, settings.options_for(options.storage_options, folder))
    _refuse_other_kind(storage, root, STATE)
    earlier = json.loads(storage.read(f"{root}/{SPLITS}") or "{}").get("splits", [])
    if (dropped := [name for name in earlier if name not in splits]) and not options.overwrite:
        raise FileExistsError(
            f"{public_url(root)} already holds the splits {dropped}. Pass overwrite=True to drop them."
        )
    for name, saving in splits.items():
        saving.prepare(f"{root}/{checked_name(name)}", settings)
    outputs = {name: saving.written(f"{root}/{name}", settings) for name, saving in splits.items()}
    fingerprints = {name: output.request[:16] for name, output in outputs.items()}
    index = {"splits": list(splits), "oncemap": {"version": VERSION, "fingerprints": fingerprints}}
    # First, so that a reader can tell when only some splits are new.
    _write_json(storage, f"{root}/{SPLITS}", index)
    for name, output in outputs.items():
        splits[name].commit(output)
    for output in outputs.values():
        output.clean()


def _refuse_other_kind(storage: Storage, root: str, name: str) -> None:
    if storage.exists(f"{root}/{name}"):
        what = "a DatasetDict" if name == SPLITS else "a single Dataset"
        raise FileExistsError(f"{public_url(root)} holds {what}. Choose another folder, or remove that one.")


def _write_json(storage: Storage, url: str, value: Any) -> None:
    storage.write(url, json.dumps(value, indent=2).encode())
