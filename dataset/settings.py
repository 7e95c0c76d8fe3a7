"""Where results are kept and where work runs."""

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar, cast, get_args

from oncemap.cache.local_tier import DEFAULT_LIMIT_BYTES, user_cache_folder
from oncemap.cache.store import Cache
from oncemap.cluster.work import ExecutorName
from oncemap.values.packing import pickles_allowed

T = TypeVar("T")
PathLike = str | os.PathLike[str]

_S3_OPTIONS = frozenset({"key", "secret", "endpoint_url", "profile", "config_kwargs", "s3"})
_UNCHANGED: Any = object()
_configured: dict[str, Any] = {}


def configure(
    *,
    cache: PathLike | None = _UNCHANGED,
    team_cache: PathLike | None = _UNCHANGED,
    executor: ExecutorName | None = _UNCHANGED,
    address: str | None = _UNCHANGED,
    storage_options: Mapping[str, Any] | None = _UNCHANGED,
    progress: bool | None = _UNCHANGED,
    allow_pickle: bool | None = _UNCHANGED,
) -> None:
    """Changes the given settings for the steps that run from now on. None restores a default.

    Args:
        cache: A folder or an fsspec URL. Default: `ONCEMAP_CACHE`, or else `$XDG_CACHE_HOME/oncemap`.
        team_cache: Read where `cache` lacks an entry, and never written. Default: `ONCEMAP_TEAM_CACHE`.
        executor: "auto", "ray" or "inline". Default: `ONCEMAP_EXECUTOR`, or else "auto".
        address: A Ray cluster to join. Default: `RAY_ADDRESS`.
        storage_options: For the cache's filesystem, and for sources that are given none of their own.
        progress: Whether to write progress to stderr. Default: yes, unless `ONCEMAP_PROGRESS` is 0.
        allow_pickle: Whether values of other types may be stored, and read, as pickles. Whoever can write to the
            cache can then run code on its readers. Default: no.
    """
    if executor not in (_UNCHANGED, None):
        _executor_name(executor, "executor")
    given = {
        "cache": cache,
        "team_cache": team_cache,
        "executor": executor,
        "address": address,
        "storage_options": storage_options,
        "progress": progress,
        "allow_pickle": allow_pickle,
    }
    _configured.update({name: value for name, value in given.items() if value is not _UNCHANGED})


@dataclass(frozen=True)
class Settings:
    """Read once when a step begins, and passed down."""

    cache: Cache
    executor: ExecutorName
    address: str | None
    progress: bool
    storage_options: Mapping[str, Any] = field(repr=False)
    allow_pickle: bool = False
    is_nested: bool = False  # A function that is being mapped makes a dataset. The outer step does the caching.

    @classmethod
    def current(cls, cache: PathLike | None = None) -> "Settings":
        if nested := _nested.get():
            return nested
        options = _configured.get("storage_options") or {}
        place = cache or _configured.get("cache") or os.environ.get("ONCEMAP_CACHE") or user_cache_folder()
        executor = _configured.get("executor") or os.environ.get("ONCEMAP_EXECUTOR") or "auto"
        progress = _configured.get("progress")
        team = _configured.get("team_cache") or os.environ.get("ONCEMAP_TEAM_CACHE")
        tier_bytes = _tier_bytes(os.environ.get("ONCEMAP_TIER_BYTES"))
        return cls(
            Cache(place, options, tier_bytes, Cache(team, options, tier_bytes) if team else None),
            _executor_name(executor, "ONCEMAP_EXECUTOR"),
            _configured.get("address"),
            os.environ.get("ONCEMAP_PROGRESS") != "0" if progress is None else progress,
            options,
            allows_pickle(),
        )

    def options_for(self, given: Mapping[str, Any] | None, url: PathLike) -> Mapping[str, Any]:
        """The configured options stand in for a source's own, but a bucket's keys go to no other kind of store."""
        is_misplaced = not os.fspath(url).startswith("s3") and not _S3_OPTIONS.isdisjoint(self.storage_options)
        return given if given is not None else {} if is_misplaced else self.storage_options

    @contextmanager
    def inside_a_function(self) -> Iterator[None]:
        token = _nested.set(replace(self, executor="inline", progress=False, is_nested=True))
        try:
            yield
        finally:
            _nested.reset(token)


_nested: ContextVar[Settings | None] = ContextVar("nested_settings", default=None)


def allows_pickle() -> bool:
    nested = _nested.get()
    return nested.allow_pickle if nested else bool(_configured.get("allow_pickle"))


def with_pickle_setting(read: Callable[..., T]) -> Callable[..., T]:
    """For the program's own reading of rows, which may hold pickles if that is configured."""
    return pickles_allowed(True)(read) if allows_pickle() else read


def _executor_name(name: object, setting: str) -> ExecutorName:
    if name not in get_args(ExecutorName):
        raise ValueError(f"{setting} must be 'auto', 'ray' or 'inline', got {name!r}.")
    return cast(ExecutorName, name)


def _tier_bytes(text: str | None) -> int:
    if text and not text.isdigit():
        raise ValueError(f"ONCEMAP_TIER_BYTES must be a whole number of bytes, got {text!r}.")
    return int(text or DEFAULT_LIMIT_BYTES)
