"""Finds the files behind a library's lazy objects, whose state holds only their names."""

import json
import warnings
from collections.abc import Iterator
from typing import Any

from oncemap.cache.fingerprint.rules import type_names


def local_files_behind(value: Any) -> list[str]:
    """Paths and globs."""
    names = type_names(type(value))
    if "pyarrow._dataset.FileFragment" in names:
        path, filesystem = value.path, value.filesystem
        while getattr(filesystem, "type_name", None) == "subtree":
            path, filesystem = filesystem.base_path + path, filesystem.base_fs
        return [path] if getattr(filesystem, "type_name", None) == "local" else []
    # A plan without paths holds its data, which would take long to write as JSON.
    if "polars.lazyframe.frame.LazyFrame" in names and b"Paths" in value.serialize():
        # No other public view of a plan has all of its paths.
        with warnings.catch_warnings(action="ignore"):
            plan = json.loads(value.serialize(format="json"))
        return [path for path in _paths_in(plan) if "://" not in path or path.startswith("file://")]
    return []


def _paths_in(node: Any, is_source: bool = False) -> Iterator[str]:
    if isinstance(node, dict):
        for name, member in node.items():
            yield from _paths_in(member, is_source or name == "Paths")
    elif isinstance(node, list):
        for member in node:
            yield from _paths_in(member, is_source)
    elif is_source and isinstance(node, str):
        yield node
