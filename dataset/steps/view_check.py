"""Notices that a cluster's worker gave a function another folder, or fewer variables, than the program has."""

import os
import time
from collections.abc import Iterable
from contextlib import suppress

from oncemap.cache.inputs import ABSENT, Input
from oncemap.cluster.surroundings import SET_BY_RAY


class ViewCheck:
    """What only the nodes have is left alone: they may hold a model, or a credential."""

    def __init__(self, step_name: str) -> None:
        self._step_name, self._began = step_name, time.time()
        self._variables, self._folder = set(os.environ), os.getcwd()

    def __call__(self, inputs: Iterable[Input]) -> None:
        for item in inputs:
            if item.kind == "variable":
                if item.digest == ABSENT and item.name in self._variables and not item.name.startswith(SET_BY_RAY):
                    raise RuntimeError(
                        f"{self._step_name} read the variable {item.name}, which is set here but not on a worker. "
                        f"Workers get those that the code names. Pass depends_on=[{item.name!r}] to send it."
                    )
            elif (item.digest == ABSENT or item.kind == "folder") and self._is_ours(item.name) and not item.holds():
                raise RuntimeError(
                    f"{self._step_name} looked at {item.name!r}, but a worker does not have this program's working "
                    "folder. Give a path that all nodes share, or read it before the step."
                )

    def _is_ours(self, path: str) -> bool:
        """Whether it is a relative path, at which nothing has changed since the step began."""
        with suppress(OSError):
            is_relative = not path.startswith(("/", "~")) and os.getcwd() == self._folder
            # A file's times are of a coarser clock.
            return is_relative and os.stat(path).st_ctime < self._began - 0.02
        return False
