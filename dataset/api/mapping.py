"""`map` and `filter`."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Literal, Self

from oncemap.api.columns import ChangingColumns
from oncemap.api.core import Names, at_least, names_of
from oncemap.cache.storage import full_name
from oncemap.cluster.work import Resources
from oncemap.elements import ELEMENT
from oncemap.plan.batching import as_one_block, in_whole_batches
from oncemap.plan.reshape import Reshape
from oncemap.settings import PathLike
from oncemap.sizes import parse_size
from oncemap.steps.assemble import MapAssembly
from oncemap.steps.calls import Transformed
from oncemap.steps.elementwise import ElementCalling
from oncemap.steps.function import Model, is_model, name_of
from oncemap.steps.op import Work
from oncemap.steps.rowwise import RowwisePlan
from oncemap.steps.step import RunOptions
from oncemap.values.features import schema_for
from oncemap.writers.encoders import write_arrow


class MappingRows(ChangingColumns):
    def map(
        self,
        function: Any = None,
        with_indices: bool = False,
        with_rank: bool = False,
        input_columns: Names | None = None,
        batched: bool = False,
        batch_size: int | None = 1000,
        drop_last_batch: bool = False,
        remove_columns: Names | None = None,
        keep_in_memory: bool = False,
        load_from_cache_file: bool | None = None,
        cache_file_name: PathLike | None = None,
        writer_batch_size: int | None = 1000,
        features: Any = None,
        disable_nullable: bool = False,
        fn_kwargs: Mapping[str, Any] | None = None,
        num_proc: int | None = None,
        suffix_template: str = "_{rank:05d}_of_{num_proc:05d}",
        new_fingerprint: str | None = None,
        desc: str | None = None,
        try_original_type: bool | None = True,
        on_mixed_types: Literal["use_json"] | None = "use_json",
        *,
        version: str | None = None,
        depends_on: Any = None,
        stateful: bool | None = None,
        num_parallel_calls: int | None = None,
        deterministic: bool | None = None,
        on_error: Literal["raise", "skip"] = "raise",
        max_retries: int = 0,
        timeout: float | None = None,
        num_cpus: float | None = None,
        num_gpus: float | None = None,
        memory: int | str | None = None,
        concurrency: int | None = None,
        fn_constructor_args: Sequence[Any] = (),
        fn_constructor_kwargs: Mapping[str, Any] | None = None,
    ) -> Self:
        """Applies `function` to each row or batch, and lays the dict that it returns over the input.

        Rows for which this code has already run on this data, anywhere, come from the cache. Where elements are
        not dicts, or `function` is a Grain `Map`, the result replaces the element.

        Args:
            function: Takes a row, or with `batched` a dict of lists. It runs on a copy of what it captures.
            with_indices: Also passes the row's position, or the batch's positions.
            with_rank: Also passes a number below `num_proc` that no other running task has; else None.
            input_columns: Passes these columns as separate arguments, in the place of the row.
            batched: Calls the function on batches, which may change the number of rows.
            batch_size: The most rows in a batch; one that ends a block may be short. None is all rows at once.
            drop_last_batch: Makes every batch full, and drops the rows that are left over.
            remove_columns: Left out of the result unless returned in a new dict. The function still sees them.
            keep_in_memory: Keeps the result in memory, and writes nothing to the cache.
            load_from_cache_file: False recomputes, and replaces the cached result.
            cache_file_name: Also writes the result to this Arrow file. It is never read back.
            writer_batch_size: The most rows whose results are held as Python values at once.
            features: The result's columns and types, to cast to.
            disable_nullable: Marks the columns as not nullable.
            fn_kwargs: Keyword arguments for the function.
            num_proc: The most tasks that run at once. It never changes the result.
            suffix_template: Has no effect, since `cache_file_name` is one file.
            new_fingerprint: Like `version`, but the same for a function of any name.
            desc: The progress bar's label.
            try_original_type: Lets a rewritten column keep its old type, if that changes no value.
            on_mixed_types: "use_json" stores mixed types as JSON; None refuses them.
            version: With the function's name, or a lambda's own text, stands for its code and all that it captures,
                so that edits do not recompute.
            depends_on: Paths, URLs or values that decide the result but that the function's code does not show.
            stateful: Whether a row's result depends on earlier rows. By default this is read from the code.
            num_parallel_calls: tf.data's name for `num_proc`; -1 is no limit.
            deterministic: False lets a lazy dataset give its blocks as they are ready.
            on_error: "skip" leaves out the rows on which the function fails. `ds.errors` lists them, and the next
                run tries them again.
            max_retries: How often a call that fails is made again, with growing pauses.
            timeout: The most seconds that a call may take. It then fails with TimeoutError.
            num_cpus: The cores of each worker.
            num_gpus: The GPUs of each worker, or a fraction of one.
            memory: What each worker needs, in bytes or as in "8GB".
            concurrency: The most workers. By default, as many as fit the cluster.
            fn_constructor_args: If `function` is a class with `__call__`, each worker makes one instance of it, with
                these arguments, and calls that.
            fn_constructor_kwargs: Likewise.
        """
        if on_mixed_types not in ("use_json", None):
            raise ValueError(f"on_mixed_types must be 'use_json' or None, got {on_mixed_types!r}.")
        removed, target = names_of(remove_columns or ()), None if features is None else schema_for(features)
        assembly = MapAssembly(removed, bool(try_original_type), on_mixed_types is not None, disable_nullable)
        columns = None if input_columns is None else names_of(input_columns)
        plan = RowwisePlan("map", with_indices, with_rank, columns, batched, batch_size, assembly=assembly)
        options = RunOptions(
            _one_for_zero(num_proc) if num_parallel_calls is None else limit_of(num_parallel_calls),
            desc,
            keep_in_memory,
            load_from_cache_file is not False,
            writer_batch_size or 1000,
            in_order=deterministic is not False,
            on_error=on_error,
            max_retries=max_retries,
            timeout=timeout,
        )
        function = _change_nothing if function is None else function
        work = Work(function, dict(fn_kwargs or {}), version, depends_on, stateful, options, None, new_fingerprint)
        work = _placed(work, (num_cpus, num_gpus, memory), concurrency, fn_constructor_args, fn_constructor_kwargs)
        source = self
        if plan.is_one_batch:
            source = self._then(Reshape(as_one_block))
        elif batched and batch_size and drop_last_batch:
            source = self._then(Reshape(partial(in_whole_batches, batch_size, True)))
        return source._call(work, plan, target, cache_file_name)

    def filter(
        self,
        function: Any = None,
        with_indices: bool = False,
        with_rank: bool = False,
        input_columns: Names | None = None,
        batched: bool = False,
        batch_size: int | None = 1000,
        keep_in_memory: bool = False,
        load_from_cache_file: bool | None = None,
        cache_file_name: PathLike | None = None,
        writer_batch_size: int | None = 1000,
        fn_kwargs: Mapping[str, Any] | None = None,
        num_proc: int | None = None,
        suffix_template: str = "_{rank:05d}_of_{num_proc:05d}",
        new_fingerprint: str | None = None,
        desc: str | None = None,
        *,
        version: str | None = None,
        depends_on: Any = None,
        stateful: bool | None = None,
        on_error: Literal["raise", "skip"] = "raise",
        max_retries: int = 0,
        timeout: float | None = None,
        num_cpus: float | None = None,
        num_gpus: float | None = None,
        memory: int | str | None = None,
        concurrency: int | None = None,
        fn_constructor_args: Sequence[Any] = (),
        fn_constructor_kwargs: Mapping[str, Any] | None = None,
    ) -> Self:
        """Keeps the rows for which `function` is truthy, and stores only which they are.

        With `batched` it returns one truth value for each row. The arguments are those of `map`.
        """
        if function is None:
            return self
        columns = None if input_columns is None else names_of(input_columns)
        plan = RowwisePlan("filter", with_indices, with_rank, columns, batched, batch_size)
        options = RunOptions(
            _one_for_zero(num_proc),
            desc,
            keep_in_memory,
            load_from_cache_file is not False,
            writer_batch_size or 1000,
            on_error=on_error,
            max_retries=max_retries,
            timeout=timeout,
        )
        work = Work(function, dict(fn_kwargs or {}), version, depends_on, stateful, options, None, new_fingerprint)
        work = _placed(work, (num_cpus, num_gpus, memory), concurrency, fn_constructor_args, fn_constructor_kwargs)
        source = self._then(Reshape(as_one_block)) if plan.is_one_batch else self
        return source._call(work, plan, None, cache_file_name)

    def _call(self, work: Work, plan: RowwisePlan, target: Any, export_to: PathLike | None) -> Self:
        if export_to is not None and work.options.keep_in_memory:
            raise ValueError("Pass keep_in_memory or cache_file_name, not both.")
        function, name = method_of(work.function, plan.kind)
        work, is_object = replace(work, function=function, name=name), function is not work.function
        if is_object or (
            self._traits.holds_elements and not self._traits.format.is_plain and ELEMENT in self.column_names
        ):
            self = self._as_given()
        chosen = self._traits.format
        needs_rows = plan.batched or plan.with_rank or plan.input_columns is not None or plan.assembly.remove_columns
        if is_object or (self._traits.holds_elements and chosen.is_plain and not needs_rows):
            index: Any = "last" if plan.with_indices else None
            merges = plan.kind == "map" and not is_object
            calling = ElementCalling(plan.kind, index=index, merges_dicts=merges, may_unpack=not is_object)
            result = self._transform(
                self._step(work, calling), holds_elements=self._traits.holds_elements or plan.kind == "map"
            )
        else:
            if chosen.transform is not None:
                work = replace(work, function=Transformed(function, chosen.transform))
            plan = replace(plan, format=chosen if chosen.type is None else self._format_for(self._schema))
            result = self._transform(self._step(work, plan))
            if chosen.columns is not None and plan.kind == "map":
                # New columns are formatted too.
                hidden = set(self._names_in_first_block) - set(chosen.columns)
                shown = tuple(name for name in result._names_in_first_block if name not in hidden)
                result = result._with(format=replace(chosen, columns=shown))
        result = result if target is None else result._cast(target, True, work.options.for_built_in())
        if export_to is not None:
            result._to_file(export_to, None, partial(write_arrow), None)
            result._exported_to = full_name(export_to)
        return result


def _placed(
    work: Work,
    needs: tuple[Any, Any, Any],
    concurrency: int | None,
    args: Sequence[Any],
    kwargs: Mapping[str, Any] | None,
) -> Work:
    if (args or kwargs) and not is_model(work.function):
        raise TypeError("fn_constructor_args and fn_constructor_kwargs need a class with __call__ as the function.")
    if concurrency is not None:
        at_least(1, concurrency=concurrency)
    cpus, gpus, memory = needs
    options = replace(
        work.options,
        num_proc=min(filter(None, (work.options.num_proc, concurrency)), default=None),
        resources=Resources(cpus, gpus, None if memory is None else parse_size(memory, "memory")),
        is_pooled=is_model(work.function) or bool(gpus),
    )
    function = Model(work.function, tuple(args), dict(kwargs or {})) if is_model(work.function) else work.function
    return replace(work, function=function, options=options)


def method_of(transform: Any, name: str) -> tuple[Any, str]:
    """The function of a transform object, ours or Grain's, and what to call it. A function is its own."""
    method = None if callable(transform) else getattr(transform, name, None)
    if method is None:
        return transform, name_of(transform)
    return method, type(transform).__name__ if getattr(method, "__self__", None) is transform else name_of(method)


def limit_of(num_parallel_calls: int | None) -> int | None:
    return None if num_parallel_calls == -1 else num_parallel_calls


def _one_for_zero(num_proc: int | None) -> int | None:
    """To `datasets`, that is the main process alone."""
    return 1 if num_proc == 0 else num_proc


def _change_nothing(*args: object, **kwargs: object) -> dict[str, Any]:
    return {}
