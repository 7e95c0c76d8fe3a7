"""A step: a function, how it is called, and how its results are laid over its input. It fits any schema."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Protocol

import pyarrow as pa

from oncemap.blocks import BlockList
from oncemap.cache.digest import key_of
from oncemap.cluster.work import Resources
from oncemap.elements import ELEMENT
from oncemap.skipped import check_on_error
from oncemap.steps.assemble import Assembly
from oncemap.steps.calls import Applied, Context


class Transform(Protocol):
    @property
    def batch_size(self) -> int | None: ...

    def apply(self, function: Any, arrays: Mapping[str, pa.ChunkedArray], count: int, context: Context) -> Applied: ...


@dataclass(frozen=True)
class RunOptions:
    """How a step runs. None of this changes its rows or its key."""

    num_proc: int | None = None
    desc: str | None = None
    keep_in_memory: bool = False
    reuse: bool = True
    max_run_rows: int = 1000
    min_run_rows: int = 1
    in_order: bool = True  # of a stream's blocks
    on_error: str = "raise"
    max_retries: int = 0
    timeout: float | None = None
    resources: Resources = Resources()  # noqa: RUF009
    is_pooled: bool = False

    def __post_init__(self) -> None:
        for name, value in (("num_proc", self.num_proc), ("writer_batch_size", self.max_run_rows)):
            if value is not None and (not isinstance(value, int) or value < 1):
                raise ValueError(f"{name} must be a whole number from 1, or None; got {value!r}.")
        check_on_error(self.on_error)
        if not isinstance(self.max_retries, int) or self.max_retries < 0:
            raise ValueError(f"max_retries must be a whole number from 0, got {self.max_retries!r}.")
        for name, amount in {"timeout": self.timeout, **self.resources._asdict()}.items():
            if amount is not None and not (
                isinstance(amount, int | float) and (0 < amount < math.inf or (name, amount) == ("num_gpus", 0))
            ):
                raise ValueError(f"{name} must be a number above 0, or None; got {amount!r}.")
        if (gpus := self.resources.num_gpus or 0) > 1 and gpus % 1:
            raise ValueError(f"num_gpus must be a whole number, or a fraction below 1; got {gpus!r}.")

    def for_built_in(self) -> "RunOptions":
        """For a step that follows from this one, and runs none of the user's code."""
        return RunOptions(
            self.num_proc, self.desc, self.keep_in_memory, self.reuse, in_order=self.in_order, on_error=self.on_error
        )

    @property
    def skips_errors(self) -> bool:
        return self.on_error == "skip"


@dataclass(frozen=True)
class Step:
    """Picklable: the function itself travels apart."""

    kind: str
    transform: Transform
    assembly: Assembly
    parameters: Mapping[str, Any] = field(default_factory=dict)  # whatever else shapes the calls
    reads: frozenset[str] | None = None  # None for all columns
    required: Mapping[str, Collection[str]] = field(default_factory=dict)  # columns, by the argument that names them
    keeps_rows: bool = False  # One row comes out for each that goes in.
    is_positional: bool = False
    differs_by_epoch: bool = False
    first_index: int = 0
    is_sequential: bool = False  # Each row's result may depend on all before it.
    follows: tuple[str, ...] = ()  # The earlier splits, whose rows count among those.
    follows_hash_seed: bool = False  # Then only this process can compute it.
    guards_state: bool = False  # It fails with UnseenStateError if it turns out to be sequential.
    function_name: str = ""
    function_key: str = ""
    options: RunOptions = field(default_factory=RunOptions)

    def __post_init__(self) -> None:
        if self.is_sequential and self.options.max_retries:
            raise ValueError(
                f"{self.name} carries state from row to row, and a retry would meet what the failed call left. "
                "Retry within the function, or pass stateful=False if no result depends on that state."
            )

    @property
    def name(self) -> str:
        return f"{self.kind}({self.function_name})"

    @cached_property
    def key(self) -> str:
        extras = [*self.follows * self.is_sequential, *["hash seed"] * self.follows_hash_seed]
        return key_of(self.kind, self.function_key, self.parameters, self.is_sequential, *extras)

    @property
    def is_whole(self) -> bool:
        """Whether it runs in this process, and is cached only as a whole."""
        return self.is_sequential or self.follows_hash_seed

    @property
    def reads_records(self) -> bool:
        return self.options.reuse and not self.is_whole

    @property
    def writes_records(self) -> bool:
        return not (self.options.keep_in_memory or self.is_whole)

    @property
    def has_use_for_spares(self) -> bool:
        return self.writes_records and not self.is_positional

    def columns_read(self, source: BlockList) -> list[str]:
        """In the schema's order."""
        if source.schema.names:
            for argument, names in self.required.items():
                source.require(names, argument)
        return [name for name in source.kinds if self.reads is None or name in self.reads or name == ELEMENT]
