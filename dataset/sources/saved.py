"""Finds the files of a dataset that `save_to_disk` wrote. Its state.json says which count."""

import json
from collections.abc import Mapping
from typing import Any, NamedTuple

from oncemap.cache.storage import Storage, locate, public_url
from oncemap.cache.watch import note_listing
from oncemap.settings import PathLike
from oncemap.sources.format import MalformedFileError, Source
from oncemap.sources.listing import IncompleteOutputError, Listing

STATE, INFO, SPLITS = "state.json", "dataset_info.json", "dataset_dict.json"
VERSION = 1
_FORMATS = (None, "numpy", "torch", "pandas", "polars", "arrow")


class SavedSplit(NamedTuple):
    listing: Listing
    format: dict[str, Any]  # the arguments of `with_format`
    fingerprint: str | None


def read_saved(place: PathLike, options: Mapping[str, Any]) -> SavedSplit | dict[str, SavedSplit]:
    storage, root = locate(place, options)
    note_listing(root, has_options=bool(options))
    try:
        if (state := _read_json(storage, f"{root}/{STATE}")) is not None:
            return _split(storage, root, state)
        if (index := _read_json(storage, f"{root}/{SPLITS}")) is not None:
            return _splits(storage, root, index)
    except (KeyError, TypeError, AttributeError) as error:
        raise MalformedFileError(f"{public_url(root)} has a state that cannot be read: {error!r}") from None
    raise FileNotFoundError(
        f"{public_url(root)} holds no saved dataset: it has neither {STATE} nor {SPLITS}. "
        "If save_to_disk was stopped, run it again."
    )


def _read_json(storage: Storage, url: str) -> Any:
    data = storage.read(url)
    try:
        found = None if data is None else json.loads(data)
    except ValueError as error:
        raise MalformedFileError(f"{public_url(url)} is not JSON: {error}") from None
    if found and (version := found.get("oncemap", {}).get("version", VERSION)) > VERSION:
        raise MalformedFileError(f"{public_url(url)} has version {version}, and needs a later release of oncemap.")
    return found


def _splits(storage: Storage, root: str, index: Any) -> dict[str, SavedSplit]:
    splits = {}
    for name in index["splits"]:
        state = _read_json(storage, f"{root}/{checked_name(name)}/{STATE}")
        split = splits[name] = state and _split(storage, f"{root}/{name}", state)
        # Each split is replaced at once, but not all at the same moment.
        if (
            not split
            or index.get("oncemap", {}).get("fingerprints", {}).get(name, split.fingerprint) != split.fingerprint
        ):
            raise IncompleteOutputError(
                f"The split {name!r} of {public_url(root)} is not the one that was saved with the others. "
                "Run save_to_disk again, or open each split's folder by itself."
            )
    return splits


def _split(storage: Storage, root: str, state: Any) -> SavedSplit:
    names = [checked_name(entry["filename"]) for entry in state["_data_files"]]
    listed = {file.url: file for file in storage.find(root)}
    if missing := [name for name in names if f"{root}/{name}" not in listed]:
        raise IncompleteOutputError(f"{public_url(root)} lacks its file {missing[0]}.")
    sources = [Source(storage, listed[f"{root}/{name}"], name) for name in names]
    format = {}
    if state.get("_format_type") in _FORMATS:
        format = {
            "type": state.get("_format_type"),
            "columns": state.get("_format_columns"),
            "output_all_columns": bool(state.get("_output_all_columns")),
            **(state.get("_format_kwargs") or {}),
        }
    return SavedSplit(Listing(sources, [root]), format, state.get("_fingerprint"))


def checked_name(name: str) -> str:
    if not name or "/" in name or "\\" in name or name.startswith("."):
        raise ValueError(f"{name!r} cannot be the name of a saved dataset's split or file.")
    return name
