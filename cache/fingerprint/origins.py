"""Tells the user's own code from installed libraries, and gives the libraries' versions."""

import os
import re
import sys
from collections.abc import Iterable
from functools import cache
from importlib.machinery import EXTENSION_SUFFIXES, PathFinder
from importlib.util import find_spec
from typing import Any

from oncemap.cache.digest import digest_bytes, digest_stream

PYTHON = f"python {sys.version_info.major}.{sys.version_info.minor}"
# These wrap users' functions, or are often captured by them, and so are in keys: by their module, their name and such
# a version. Raise it only where their results change.
_HELD_VERSIONS = [
    (
        re.compile(r"oncemap\.(steps\.|api\.(mapping|elements|ordering)|dataset_dict|transforms|adapters|nests)"),
        "0.1.0",
    ),
    (re.compile(r"oncemap\.values\.features"), "0.5.0"),
]
_STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep
_NAME_IN_PATH = re.compile(r"[/\\]([^/\\.]+)")
_LIBRARY_FOLDER = re.compile(r"[/\\](site|dist)-packages[/\\]")


def is_library_file(path: str) -> bool:
    return path.startswith(_STANDARD_LIBRARY) or _LIBRARY_FOLDER.search(path) is not None


def library_version(module_name: str | None) -> str | None:
    """What identifies a module's code, or None if it is the user's and has to be followed. Imports nothing."""
    if not module_name or module_name == "__main__":
        return None
    top = module_name.partition(".")[0]
    if top == "oncemap":
        held = (version for modules, version in _HELD_VERSIONS if modules.match(module_name))
        return f"oncemap {next(held, sys.modules[top].__version__)}"
    location = _nearest_location(module_name)
    if location is None:
        built_in = top in sys.stdlib_module_names or top in sys.builtin_module_names
        return PYTHON if built_in else None
    return _version_at(location, top)


def places_of_own_packages(names: Iterable[str]) -> list[str]:
    """Where those of the names that are the user's modules, or lie in one, are now."""
    tops = {name.partition(".")[0] for name in names} - {"__main__"}
    return sorted(filter(None, (_location(top) for top in tops if top.isidentifier() and not library_version(top))))


def is_namespace(module_name: str) -> bool:
    """Such as `google.cloud`, whose members come from several distributions."""
    return os.path.isdir(_nearest_location(module_name) or "")


def _nearest_location(name: str) -> str | None:
    """Of a module that may not be imported yet, or else of the package that it would be in."""
    top, *parts = name.split(".")
    location = _location(name) or _location(top)
    for part in parts:
        if not (location and os.path.isdir(location) and (spec := PathFinder.find_spec(part, [location]))):
            break
        location = spec.origin or os.path.join(location, part)
    return location


def _location(name: str) -> str | None:
    """A module's file, or the folder of a namespace package."""
    found: Any = getattr(sys.modules.get(name), "__dict__", None)
    if found is not None:
        file, folders = found.get("__file__"), found.get("__path__")
    elif "." not in name and (spec := find_spec(name)) is not None:
        file, folders = spec.origin if spec.has_location else None, spec.submodule_search_locations
    else:
        return None
    # A few libraries give their pseudo-modules a made-up relative name.
    if isinstance(file, str) and (os.path.isabs(file) or "." not in name):
        return file
    return next(iter(folders), None) if folders and "." not in name else None


@cache
def _version_at(location: str, top: str) -> str | None:
    # Remembered, because a process keeps the code that it loaded even if the files are replaced.
    if location.startswith(_STANDARD_LIBRARY) and not _LIBRARY_FOLDER.search(location):
        return PYTHON
    starts = [match.start() for match in _NAME_IN_PATH.finditer(location) if match[1] == top]
    for start in reversed(starts):
        if version := _distribution_version(location[:start], top, location[start + 1 :]):
            return version
    if location.endswith(tuple(EXTENSION_SUFFIXES)) or (_is_system_package(location, starts)):
        with open(location, "rb") as file:
            return f"{top} {digest_stream(file)}"
    return None


def _is_system_package(location: str, starts: list[int]) -> bool:
    """Operating systems install libraries without a list of their files."""
    return os.path.isfile(location) and any(location[:start].endswith("dist-packages") for start in starts)


def _distribution_version(root: str, top: str, relative: str) -> str | None:
    # importlib.metadata.packages_distributions() takes longer than a whole cache hit.
    names = _distributions(root)
    namesakes = [name for name in names if name.partition("-")[0].lower() == top.lower()]
    needle = b"\n" + os.fsencode(relative) + b"/" * os.path.isdir(os.path.join(root, relative))
    for name in namesakes + names:
        files = _listed_files(root, name)
        if needle in files:
            version = name.removesuffix(".dist-info").replace("-", " ")
            if not os.path.exists(os.path.join(root, name, "direct_url.json")):
                return version
            # Installed from a folder or a repository, where code changes and the version stays.
            sources = sorted(line for line in files.splitlines() if b".py," in line or b".so," in line)
            return f"{version} {digest_bytes(b' '.join(sources))[:12]}"
    return None


@cache
def _distributions(root: str) -> list[str]:
    names = os.listdir(root) if os.path.isdir(root) else []
    return sorted(name for name in names if name.endswith(".dist-info"))


@cache
def _listed_files(root: str, distribution: str) -> bytes:
    try:
        with open(os.path.join(root, distribution, "RECORD"), "rb") as file:
            return b"\n" + file.read()
    except FileNotFoundError:
        return b""


def is_importable(value: Any) -> bool:
    """Whether a class or function is what its module and qualified name lead to."""
    found: Any = sys.modules.get(getattr(value, "__module__", None) or "")
    for name in getattr(value, "__qualname__", "<unnamed>").split("."):
        found = getattr(found, name, None)
    return found is value


def is_library_name(value: Any) -> bool:
    """Whether a library's version and a name say all about a class or function."""
    # A decorator copies `__module__` from what it wraps; the globals tell where the code is from.
    home = getattr(value, "__globals__", None)
    if isinstance(home, dict) and not library_version(home.get("__name__")):
        return False
    return bool(library_version(getattr(value, "__module__", None))) and is_importable(value)
