"""Applies one function to independent items, for jobs that are mostly reading or writing."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Any

from oncemap.cluster.choose import Placement
from oncemap.cluster.failure import Failure
from oncemap.cluster.feeder import Feeder
from oncemap.cluster.progress import Progress
from oncemap.cluster.scheduler import ItemFailedError, Scheduler
from oncemap.cluster.work import Item, Turn


@dataclass(frozen=True)
class SimpleJob:
    do: Callable[[Any], Any]  # safe to call from several threads
    waits_on_network: bool
    check_worker: Callable[[], None] | None = None

    def start(self) -> "SimpleJob":
        if self.check_worker is not None:
            self.check_worker()
        return self

    def prepare(self, item: Any) -> Any:
        return self.do(item)

    def run(self, prepared: Any, turn: Turn) -> Callable[[], Any]:
        return lambda: prepared

    def describe(self, error: BaseException) -> Failure:
        return Failure.of(error)


def run_all(
    job: SimpleJob,
    items: Sequence[Item],
    placement: Placement,
    progress: Progress,
    is_reused: Callable[[Any], bool] = lambda result: False,
) -> tuple[list[Any], str]:
    """The results in the items' order, and the name of the executor."""
    scheduler = Scheduler(job, items, placement)
    by_item = {}
    try:
        with closing(progress), closing(scheduler.results(progress.advance)) as results:
            for item, result in results:
                by_item[id(item)] = result
                progress.advance(item.weight, is_reused(result))
    except ItemFailedError as failed:
        error = failed.failure.rebuild()
    else:
        return [by_item[id(item)] for item in items], scheduler.executor_name
    raise error


def run_in_order(job: SimpleJob, items: Sequence[Item], placement: Placement) -> Iterator[Any]:
    """Each result as soon as those before it are there."""
    scheduler = Scheduler(job, [], placement)
    feeder, by_item, delivered = Feeder(scheduler, iter(items)), {}, 0
    feeder.top_up(0)
    try:
        with closing(scheduler.results(lambda: None)) as results:
            for item, result in results:
                by_item[id(item)] = result
                while delivered < len(items) and id(items[delivered]) in by_item:
                    yield by_item.pop(id(items[delivered]))
                    delivered += 1
                feeder.top_up(delivered)
        return
    except ItemFailedError as failed:
        error = failed.failure.rebuild()
    raise error
