"""A step as an operation of a plan: it studies the user's function, and runs it at once or on a stream."""

import copy
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from types import FunctionType
from typing import Any

from oncemap.cache.digest import DIGEST_LENGTH, key_of
from oncemap.cache.fingerprint import Fingerprint
from oncemap.cache.fingerprint.code import summarise
from oncemap.cache.fingerprint.hash_seed import uses_of_hash_seed
from oncemap.cache.store import MissingObjectError
from oncemap.frames import warn
from oncemap.plan.node import Made, Node, Op, Stream
from oncemap.settings import Settings
from oncemap.skipped import SetAside
from oncemap.steps.forerunners import forget_forerunners
from oncemap.steps.function import StudiedFunction, UnseenStateError
from oncemap.steps.fused import FusedRun, Stage
from oncemap.steps.ledger import Ledger
from oncemap.steps.manifest import manifest_of
from oncemap.steps.relay import Relay, Relayed, relay_of
from oncemap.steps.runner import placement_of, run_step
from oncemap.steps.step import RunOptions, Step
from oncemap.steps.worker import StepJob

_CARRIES = (
    "{step} carries {names} from one row to the next, so it runs in one process, in order, and is cached only as a "
    "whole. It runs on a copy, so your own stays as it is. "
    "Pass stateful=True to confirm that, or stateful=False if no row's result depends on earlier rows."
)
_DISCARDS = (
    "{step} changes {names}, but runs on a copy, so your own stays as it is. Return such values as a column, or "
    "pass stateful=False to confirm that they are not needed."
)
_HASHES = (
    "{step} uses {names}, which for text differs in each process, so it runs in this one, and again in each run unless "
    "PYTHONHASHSEED is set. Use hashlib, zlib.crc32 or sorted; or pass stateful=False if no text is hashed."
)
# Where an input is endless, its epochs' indices begin this far apart.
_ENDLESS_EPOCH_ROWS = 1 << 40


@dataclass(frozen=True)
class Work:
    """The user's function, with the arguments that concern it whatever the transform."""

    function: Any = None  # None for a step that runs no code of the user's
    fn_kwargs: Mapping[str, Any] = field(default_factory=dict)
    version: str | None = None
    depends_on: Any = None
    stateful: bool | None = None
    options: RunOptions = field(default_factory=RunOptions)
    name: str | None = None
    fingerprint: str | None = None

    def pinned_code(self, found: Fingerprint) -> str | None:
        """What stands for the function. Two functions that are both at version "1" are still two."""
        if self.function is None:
            return "built in"
        if self.version is None:
            return self.fingerprint
        if re.fullmatch(f"[0-9a-f]{{{DIGEST_LENGTH}}}", version := str(self.version)):
            return version
        # A lambda has no name but its text.
        lambdas = [each for each in found.functions if each.__name__ == self.name == "<lambda>"]
        return key_of(self.name, version, *map(_text_of, lambdas[:1]))


def _text_of(function: FunctionType) -> str:
    """Its code, the names that it uses, and its plain defaults; not what those names stand for."""
    summary = summarise(function.__code__)
    values = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
    plain = [value if type(value) in (bool, int, float, str, bytes) else None for value in values]
    return repr((summary.digest, summary.references, plain))


class StepOp(Op):
    is_user_code = True

    def __init__(
        self,
        work: Work,
        plan: Callable[[StudiedFunction], Step],
        settings: Settings,
        is_lazy: bool,
        differs_by_epoch: bool = False,
    ) -> None:
        self._work, self._settings = work, settings
        self._function = function = self._study(None)
        self._streamed: list[SetAside] = []
        self._is_current = True  # Whether the function may be taken to be as it was studied.
        step = plan(function)
        is_sequential = bool(function.state.carried) if work.stateful is None else work.stateful
        # Such a filter puts its hashes into a set of those seen, and none into its result.
        is_deduplicating = is_sequential and step.kind == "filter"
        hashing = [] if work.stateful is False or is_deduplicating else uses_of_hash_seed(function.found)
        is_relayed = work.function is not None and not (is_lazy or settings.is_nested or work.options.is_pooled)
        self._relay = relay_of(work.function) if is_relayed else None
        self._split: int | None = None
        options = replace(work.options, min_run_rows=min(step.options.min_run_rows, work.options.max_run_rows))
        self._step = replace(
            step,
            function_name=function.name,
            function_key=function.key,
            follows_hash_seed=bool(hashing),
            is_positional=step.is_positional or function.is_positional,
            is_sequential=is_sequential,
            differs_by_epoch=differs_by_epoch,
            keeps_rows=step.keeps_rows and not options.skips_errors,
            guards_state=work.stateful is None and not is_sequential,
            options=replace(options, keep_in_memory=True, reuse=False) if settings.is_nested else options,
        )
        if work.stateful is None and (names := function.state.carried or function.state.discarded):
            self._warn(_CARRIES if function.state.carried else _DISCARDS, names)
        if hashing:
            self._warn(_HASHES, hashing)
        if is_lazy:
            function.freeze(self._step.guards_state)

    def _study(self, random_states: Mapping[str, str] | None) -> StudiedFunction:
        work = self._work
        function = bool if work.function is None else work.function
        studied = StudiedFunction(
            function, work.fn_kwargs, work.pinned_code, work.depends_on, self._settings, random_states
        )
        studied.name = studied.name if work.name is None else work.name
        return studied

    def _checked_function(self) -> StudiedFunction:
        """An eager step holds no snapshot, so to run again it needs the function to be unchanged."""
        if not (self._is_current or self._function.is_frozen):
            function = self._study(self._function.random_states)
            if function.key != self._function.key:
                raise MissingObjectError(
                    f"{self._step.name} has to run again, for a lost cache object or another epoch, but the function "
                    "or something that it uses has changed since. Run the program again."
                )
            self._function = function
        self._is_current = False
        return self._function

    def run(self, parents: Sequence[Node], repairing: bool) -> Made:
        function = self._checked_function()
        if self._relay is not None and self._split is None and parents[0].content.blocks:
            self._join(self._relay, function, parents[0])
        try:
            made = self._run(function, parents[0], repairing)
        except UnseenStateError as error:
            self._warn(_CARRIES, error.args)
            self._make_sequential()
            made = self._run(function, parents[0], repairing)
        if self._relay is not None:
            # An earlier run may have found that out.
            expected = manifest_of(self._step, parents[0].content, self._settings).key
            self._relay.is_sequential |= self._step.is_sequential or made.key != expected
        self._step = replace(self._step, options=replace(self._step.options, reuse=not self._settings.is_nested))
        return made

    def _make_sequential(self) -> None:
        self._step = replace(self._step, is_sequential=True, guards_state=False)

    def _join(self, relay: Relay, function: StudiedFunction, parent: Node) -> None:
        def rerun() -> None:
            self._make_sequential()
            self._run(function, parent, repairing=True)

        self._split, self._step = len(relay.reruns), replace(self._step, follows=tuple(relay.inputs))
        if relay.is_sequential:
            self._make_sequential()
        relay.inputs.append(parent.content.identity)
        relay.reruns.append(rerun)

    def _run(self, function: StudiedFunction, parent: Node, repairing: bool) -> Made:
        if self._relay is not None and self._split is not None and self._step.is_sequential:
            function = function.shipped_as(partial(Relayed.of, self._relay, self._split))
        return run_step(self._step, function, parent.content, self._settings, parent.step_keys(), repairing)

    def stream(self, parents: Sequence[Node], in_pieces: bool) -> Stream:
        ops, upstream = [self], parents[0]
        while isinstance(upstream.op, StepOp) and not upstream.is_eager and _can_fuse(upstream.op._step, ops):
            ops, upstream = [upstream.op, *ops], upstream.parents[0]
        functions = [op._checked_function() for op in ops]
        stages, keys = [], upstream.step_keys()
        for op, function in zip(ops, functions, strict=True):
            function.freeze(op._step.guards_state)
            shipped, classes = function.ship(op._step.guards_state)
            step, cache = op._step, op._settings.cache
            if upstream.is_endless:
                # Its results would fill any disk.
                step = replace(step, options=replace(step.options, keep_in_memory=True))
            elif not step.options.keep_in_memory:
                cache.prepare()
                if not step.options.reuse:
                    forget_forerunners(cache, step.key)
            ledger = Ledger(None if step.options.keep_in_memory else cache, op.stream_key(keys), step.name, keys)
            op._streamed, keys = [], [ledger.key]
            is_distant = cache.is_remote and (step.reads_records or step.writes_records)
            stages.append(Stage(StepJob(step, shipped, op._settings, is_distant), classes, ledger, op._streamed))
        placement = placement_of([stage.job.step for stage in stages], functions, self._settings)
        return FusedRun(stages, placement._replace(is_streamed=True)).stream(upstream.stream(), in_pieces)

    def stream_key(self, parents: Sequence[str]) -> str:
        return key_of("lazy", self._step.key, parents)

    def skipped_so_far(self) -> tuple[str, Sequence[SetAside]]:
        return self._step.name, self._streamed

    def for_epoch(self, epoch: int, parents: Sequence[Node]) -> Op:
        if not self._step.differs_by_epoch:
            return self
        self.freeze()
        later = copy.copy(self)
        rows = None if parents[0].is_endless else parents[0].content.num_rows
        later._step = replace(self._step, first_index=first_index_of(epoch, rows))
        return later

    def is_random(self) -> bool:
        return self._step.kind == "random_map"

    def on_picked_rows(self) -> Op | None:
        step = self._step
        is_by_row = step.keeps_rows or (step.kind == "map" and step.transform.batch_size is None)
        if not is_by_row or step.is_sequential or step.options.skips_errors:
            return None
        picked = copy.copy(self)
        options = replace(step.options, keep_in_memory=True, reuse=False, in_order=True)
        picked._step = replace(step, keeps_rows=True, options=options)
        return picked

    def freeze(self) -> None:
        self._checked_function().freeze(self._step.guards_state)

    def __copy__(self) -> "StepOp":
        twin = object.__new__(type(self))
        vars(twin).update(vars(self))
        return twin

    def __getstate__(self) -> dict[str, Any]:
        """Another process gets the snapshot. Without one it fails where this one would."""
        with suppress(MissingObjectError):
            self.freeze()
        return {**vars(self), "_work": Work(), "_is_current": False, "_relay": None}

    def _warn(self, message: str, names: Sequence[str]) -> None:
        warn(message.format(step=self._step.name, names=", ".join(f"`{name}`" for name in dict.fromkeys(names))))


def first_index_of(epoch: int, num_rows: int | None) -> int:
    """For a step that draws anew in each epoch. An endless input has no number of rows."""
    return epoch * (_ENDLESS_EPOCH_ROWS if num_rows is None else num_rows)


def _can_fuse(earlier: Step, later: Sequence[StepOp]) -> bool:
    """A step that needs positions can follow only those that keep them."""
    steps = [op._step for op in later]
    if earlier.is_whole or steps[0].is_whole:
        return False
    return earlier.keeps_rows or not any(step.is_positional for step in steps)
