"""Runs tasks on Ray actors, which keep their job's model and GPUs until the job ends."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from itertools import count
from typing import Any

import ray

from oncemap.cluster.connection import is_connected
from oncemap.cluster.ray_executor import RayExecutor, run_on_worker
from oncemap.cluster.work import Job, Placement, Report, Task

_GRACE_SECONDS = 6.0  # A task hands its rows in after five.


class _Actor:
    def run(self, *arguments: Any) -> Report:
        return run_on_worker(*arguments)

    def greet(self) -> Report:
        return Report([], 0)


@cache
def _actor_class() -> Any:
    return ray.remote(_Actor)


@dataclass
class _Member:
    actor: Any
    awaited: Any  # its greeting or its task, or None while it is idle
    ticket: object | None = None


class ActorPool(RayExecutor):
    """A task waits here, and not at an actor: one may never start, where other jobs hold the cluster."""

    def __init__(self, job: Job, placement: Placement, is_embedded: bool) -> None:
        super().__init__(job, placement, is_embedded)
        self._options: dict[str, Any] = {**self._nodes.request}
        if placement.is_streamed:
            # Actors that held every core would starve the tasks that feed them.
            threads = {"OMP_NUM_THREADS": str(max(1, int(self._options["num_cpus"])))}
            self._options |= {"num_cpus": 0, "scheduling_strategy": "SPREAD", "runtime_env": {"env_vars": threads}}
        self._members: dict[int, _Member] = {}  # by rank
        self._waiting: deque[tuple[object, Task]] = deque()

    def arrange(self, queue: deque[Any]) -> None:
        pass

    def submit(self, task: Task) -> Any:
        self._waiting.append((ticket := object(), task))
        self._dispatch()
        return ticket

    def _dispatch(self) -> None:
        for rank, member in self._members.items():
            if member.awaited is None and self._waiting:
                member.ticket, task = self._waiting.popleft()
                task = self._as_sent(task._replace(turn=task.turn._replace(slot=rank)))
                member.awaited = member.actor.run.remote(*self._job, task)
        while len(self._waiting) > sum(member.ticket is None for member in self._members.values()):
            actor = _actor_class().options(**self._options).remote()
            self._members[next(rank for rank in count() if rank not in self._members)] = _Member(
                actor, actor.greet.remote()
            )

    def next_done(self, handles: Sequence[Any], timeout: float) -> tuple[Any, Report] | None:
        self._dispatch()
        ranks = {member.awaited: rank for rank, member in self._members.items() if member.awaited is not None}
        done, _ = ray.wait(list(ranks), timeout=timeout)
        if not done:
            self._nodes.check()
            return None
        member, report = self._members[ranks[done[0]]], self._report_of(done[0])
        ticket, member.awaited, member.ticket = member.ticket, None, None
        if report.lost or (report.failure and ticket is None):
            ray.kill(self._members.pop(ranks[done[0]]).actor)
            # Otherwise actors that cannot start would be replaced for ever.
            ticket = ticket or (self._waiting.popleft()[0] if self._waiting else None)
        return None if ticket is None else (ticket, report)

    def close(self, handles: Sequence[Any]) -> None:
        if not is_connected():
            return
        if running := [member.awaited for member in self._members.values() if member.ticket is not None]:
            ray.wait(running, num_returns=len(running), timeout=_GRACE_SECONDS)
        while self._members:
            ray.kill(self._members.popitem()[1].actor)
