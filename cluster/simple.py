"""Applies one function to independent items, for jobs that are mostly reading or writing."""

from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Any, NamedTuple

from oncemap.cluster.choose import starts_on_ray
from oncemap.cluster.failure import Failure
from oncemap.cluster.feeder import Feeder
from oncemap.cluster.progress import Progress
from oncemap.cluster.scheduler import ItemFailedError, Scheduler
from oncemap.cluster.work import Item, Placement, Turn


class Later:
    """The result for an item that another job is at."""


@dataclass(frozen=True)
class SimpleJob:
    do: Callable[[Any], Any]  # safe to call from several threads
    waits_on_network: bool
    check_worker: Callable[[], None] | None = None

    def warm_up(self) -> None:
        pass

    def start(self) -> "SimpleJob":
        if self.check_worker is not None:
            self.check_worker()
        return self

    def prepare(self, item: Any) -> Any:
        return self.do(item)

    def run(self, prepared: Any, turn: Turn) -> Callable[[], Any]:
        return lambda: prepared

    def discard(self, prepared: Any) -> None:
        pass

    def describe(self, error: BaseException) -> Failure:
        return Failure.of(error)


def has_threads_to_spare(placement: Placement) -> bool:
    """Whether work that releases the GIL is best overlapped in this process, as if it waited for a network."""
    return placement.executor == "auto" and placement.max_tasks is None and not starts_on_ray(placement)


class Finished(NamedTuple):
    results: list[Any]  # in the items' order
    scheduler: Scheduler


def _results(scheduler: Scheduler, on_wait: Callable[[], None]) -> Generator[tuple[Any, Any], None, None]:
    try:
        with closing(scheduler.results(on_wait)) as results:
            for item, result in results:
                if isinstance(result, Later):
                    scheduler.add_later(item)
                else:
                    yield item, result
        return
    except ItemFailedError as failed:
        error = failed.failure.rebuild()
    raise error


def run_all(
    job: SimpleJob,
    items: Sequence[Item],
    placement: Placement,
    progress: Progress,
    is_reused: Callable[[Any], bool] = lambda result: False,
) -> Finished:
    scheduler, by_item = Scheduler(job, items, sum(item.weight for item in items), placement), {}
    with closing(progress), closing(_results(scheduler, progress.advance)) as results:
        for item, result in results:
            by_item[id(item)] = result
            progress.advance(item.weight, is_reused(result))
    return Finished([by_item[id(item)] for item in items], scheduler)


def run_in_order(job: SimpleJob, items: Sequence[Item], placement: Placement, ahead: int = 1) -> Iterator[Any]:
    """Each result as soon as those before it are there. At least `ahead` are asked for at a time."""
    scheduler = Scheduler(job, [], 0, placement)
    feeder, by_item, delivered = Feeder(scheduler, iter(items), ahead), {}, 0
    feeder.top_up(0)
    with closing(_results(scheduler, lambda: None)) as results:
        for item, result in results:
            by_item[id(item)] = result
            while delivered < len(items) and id(items[delivered]) in by_item:
                yield by_item.pop(id(items[delivered]))
                delivered += 1
            feeder.top_up(delivered)
