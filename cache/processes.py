"""Names this process, so that another on the same machine can tell at once when it has died."""

import math
import os
import socket
from contextlib import suppress
from functools import cache

from msgspec import Struct

_CLOCK_SECONDS = 60.0  # by which the clock may have been set since


class Process(Struct, frozen=True, array_like=True):
    machine: str
    pid: int

    def has_died(self, alive_at: float = math.inf) -> bool:
        """False where that cannot be seen from here. One that began after `alive_at` only has the same id."""
        if self.machine != _machine():
            return False
        import psutil

        try:
            process = psutil.Process(self.pid)
            return process.status() == psutil.STATUS_ZOMBIE or process.create_time() > alive_at + _CLOCK_SECONDS
        except psutil.Error as error:
            # Where other users' processes are hidden, they can still be signalled.
            return isinstance(error, psutil.NoSuchProcess) and not psutil.pid_exists(self.pid)


def this_process() -> Process:
    return Process(_machine(), os.getpid())


@cache
def _machine() -> str:
    """Containers may share a host name, and each have their own process ids."""
    marks = [socket.gethostname()]
    with suppress(OSError), open("/proc/sys/kernel/random/boot_id") as file:
        marks += [file.read(8), str(os.stat("/proc/self/ns/pid").st_ino)]
    return "/".join(marks)
