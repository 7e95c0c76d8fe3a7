"""The contract between the code that has work to do and the executors that do it."""

from collections import deque
from collections.abc import Callable, Collection, Sequence
from typing import Any, Literal, NamedTuple, Protocol

from oncemap.cluster.failure import Failure

ExecutorName = Literal["auto", "ray", "inline"]


class Turn(NamedTuple):
    """What a worker is told along with its items."""

    slot: int  # Tasks that run at the same time have different slots, counted from 0.
    workers: int  # How many tasks can run at once.
    share_after: float  # Seconds after which a slow item should hand back its rest, for others to take.
    takers: int  # How many workers may be there to take a part of that rest.
    part_seconds: float  # A longer part would keep the other workers waiting at the job's end.
    crashes: int = 0  # How often a process has died with this item. It then comes alone.
    is_disposable: bool = False  # Whether this process may be ended to stop a function that hangs.


class Resources(NamedTuple):
    """What each worker needs."""

    num_cpus: float | None = None
    num_gpus: float | None = None
    memory: int | None = None


class Placement(NamedTuple):
    """Where a job may run."""

    executor: ExecutorName
    address: str | None = None
    max_tasks: int | None = None
    variables: Collection[str] = ()  # Of these names, a cluster's workers get the driver's variables.
    label: str = ""
    resources: Resources = Resources()
    is_pooled: bool = False  # Whether its workers are its own until it ends, as a model needs.
    is_streamed: bool = False  # Then other jobs, which feed it, run at the same time.
    # On a node: which of these `local_copy` names of items it has a copy of.
    find_copies: Callable[[list[str]], list[str]] | None = None


class Item(Protocol):
    @property
    def weight(self) -> int:
        """Rows or bytes: anything that time is roughly proportional to."""

    @property
    def nbytes(self) -> int:
        """Roughly the memory that it takes once prepared."""


class Worker(Protocol):
    """Does an item in three stages, so that reading and storing overlap with the work on its neighbours.

    An item may be done again if its process dies, and may be prepared and then left to another task.
    """

    @property
    def waits_on_network(self) -> bool: ...

    def prepare(self, item: Any) -> Any:
        """In any thread."""

    def run(self, prepared: Any, turn: Turn) -> Callable[[], Any]:
        """In the task's own thread, in order. What it returns gives the result, in any thread."""

    def discard(self, prepared: Any) -> None:
        """For what will not be run here."""

    def describe(self, error: BaseException) -> Failure: ...


class Job(Protocol):
    """Picklable. It is sent once, and started once in each process that gets some of its items."""

    @property
    def waits_on_network(self) -> bool: ...

    def warm_up(self) -> None:
        """Imports what its items will need, in a process that has time to spare."""

    def start(self) -> Worker: ...


class Task(NamedTuple):
    items: Sequence[Item]
    turn: Turn
    seconds: float  # No further item is begun after this long.
    fills_cluster: bool = False  # Whether there is work for every core.


class Report(NamedTuple):
    results: list[Any]  # for the leading items
    seconds: float
    failure: Failure | None = None  # of the item after those
    worker: str = ""  # its machine and process
    began: float = 0  # by that machine's clock
    lost: Literal["process", "machine", None] = None  # What died, so that nothing is known of the items.


class Executor(Protocol):
    """Runs the tasks of one job."""

    @property
    def name(self) -> str: ...

    def capacity(self, seconds_left: float) -> int:
        """How many tasks it can run at once, now. It may grow, given the worker-seconds that are left."""

    def arrange(self, queue: deque[Any]) -> None:
        """May bring to the front the items that suit the worker that is free."""

    def submit(self, task: Task) -> Any:
        """Returns a hashable handle."""

    def next_done(self, handles: Sequence[Any], timeout: float) -> tuple[Any, Report] | None: ...

    def close(self, handles: Sequence[Any]) -> None:
        """Stops these tasks, and gives its workers back."""
