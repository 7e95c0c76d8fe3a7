"""Notices that a cluster's worker gave a function another folder, or fewer variables, than the program has."""

import os
import time
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property

from oncemap.cache.inputs import ABSENT, Input
from oncemap.cluster.choose import starts_on_ray
from oncemap.cluster.connection import connect, ships_its_folder
from oncemap.cluster.surroundings import SET_BY_RAY
from oncemap.cluster.work import Placement


class ViewCheck:
    """What only the nodes have is left alone: they may hold a model, or a credential."""

    def __init__(self, step_name: str, placement: Placement) -> None:
        self._step_name, self._began, self._placement = step_name, time.time(), placement

    @cached_property
    def _is_needed(self) -> bool:
        return starts_on_ray(self._placement) and not connect(self._placement.address)

    def __call__(self, inputs: Sequence[Input]) -> None:
        for item in inputs if inputs and self._is_needed else ():
            if item.kind == "variable":
                is_sent = item.name in self._placement.variables or item.name.startswith(SET_BY_RAY)
                if item.digest == ABSENT and item.name in os.environ and not is_sent:
                    raise RuntimeError(
                        f"{self._step_name} read the variable {item.name}, which is set here but not on a worker. "
                        f"Workers get those that the code names. Pass depends_on=[{item.name!r}] to send it."
                    )
            elif self._may_lack(item) and self._is_ours(item.name) and not item.holds():
                raise RuntimeError(
                    f"{self._step_name} looked at {item.name!r}, but a worker does not have this program's working "
                    "folder. Give a path that all nodes share, or read it before the step."
                )

    def _may_lack(self, item: Input) -> bool:
        return item.digest == ABSENT or (item.kind == "folder" and not ships_its_folder())

    def _is_ours(self, path: str) -> bool:
        """Whether it is a relative path, at which nothing has changed since the step began."""
        with suppress(OSError):
            is_relative = not path.startswith(("/", "~")) and "chdir" not in self._placement.variables
            # A file's times are of a coarser clock.
            return is_relative and os.stat(path).st_ctime < self._began - 0.02
        return False
