"""A private Ray for one program: on loopback, silent towards the outside, and gone when the program is."""

import atexit
import os
import secrets
import select
import shutil
import signal
import subprocess
import sys
import tempfile
from contextlib import suppress

from oncemap.cluster.failure import WorkerError
from oncemap.cluster.machine import usable_cpus, worker_variables

_START_SECONDS = 120
# A socket's path may have about 104 bytes, of which Ray takes 64.
_MAX_TEMP_PATH = 20

QUIET_VARIABLES = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Despite its name, this makes Ray listen on 127.0.0.1 alone.
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",  # Under `uv run`, Ray would upload the current directory.
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_AUTH_MODE": "token",
}


class EmbeddedRay:
    """Starts in the background as soon as it is made."""

    def __init__(self) -> None:
        # Without a token in the environment, Ray would write one to the home directory.
        self.variables = {**QUIET_VARIABLES, "RAY_AUTH_TOKEN": secrets.token_hex(32)}
        parent = tempfile.gettempdir()
        self._folder = tempfile.mkdtemp(prefix="oncemap-", dir=parent if len(parent) <= _MAX_TEMP_PATH else "/tmp")
        self._owner = os.getpid()
        self._address: str | None = None
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        self._reply, reply_end = os.pipe()
        script = os.path.join(os.path.dirname(__file__), "head.py")
        self._head = subprocess.Popen(
            [sys.executable, "-P", script, self._folder, *map(str, (usable_cpus(), self._owner, reply_end))],
            env=worker_variables() | self.variables,
            stdin=subprocess.PIPE,
            stdout=self._log,
            stderr=self._log,
            pass_fds=[reply_end],
            start_new_session=True,
        )
        os.close(reply_end)
        atexit.register(self.stop)

    def is_ready(self, timeout: float = 0) -> bool:
        """Whether `address` would return or fail at once."""
        return self._address is not None or bool(select.select([self._reply], [], [], timeout)[0])

    def address(self) -> str:
        if self._address is None:
            self._address = os.read(self._reply, 1024).decode() if self.is_ready(_START_SECONDS) else ""
        if not self._address:
            self._log.seek(0)
            raise WorkerError(
                f"Ray did not start:\n{self._log.read().decode(errors='replace')[-2000:]}\n"
                "Set ONCEMAP_EXECUTOR=inline to work without it."
            )
        return self._address

    def stop(self) -> None:
        if os.getpid() != self._owner or self._head.returncode is not None:
            return
        if self.is_ready():
            self._head.communicate(b"stop")
        else:
            # Waiting for a Ray that was not needed after all would only delay the exit.
            with suppress(ProcessLookupError):
                os.killpg(self._head.pid, signal.SIGKILL)
            self._head.communicate()
            shutil.rmtree(self._folder, ignore_errors=True)
        self._log.close()
