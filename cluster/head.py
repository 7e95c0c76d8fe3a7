"""The process that owns an embedded Ray. It tells the driver the address, and cleans up when that is gone.

A process of its own keeps Ray's private API out of the user's, and can tidy up after a SIGKILL.
It is run as a script, so that it need not import Arrow.
"""

import os
import select
import shutil
import sys
from contextlib import suppress

import psutil


def _start_ray(folder: str, cpus: int) -> str:
    import ray
    from ray._private.node import Node

    # The API server starts even without a dashboard, and asks cloud metadata addresses where it runs.
    Node.start_api_server = lambda *args, **kwargs: None  # type: ignore[method-assign]
    # The autoscaler's monitor has nothing to scale here, and takes a second of CPU to start.
    Node.start_monitor = lambda *args, **kwargs: None  # type: ignore[method-assign]
    ray.init(
        address="local",
        num_cpus=cpus,
        resources={"TPU": 0},  # Looking for TPUs asks a metadata address too.
        include_dashboard=False,
        log_to_driver=False,
        _temp_dir=folder,
    )
    return str(ray.get_runtime_context().gcs_address)


def _kill_own_session() -> None:
    """Ray's workers leave their parent's process group, but not its session."""
    victims = []
    for process in psutil.process_iter():
        with suppress(OSError, psutil.Error):
            if process.pid != os.getpid() and os.getsid(process.pid) == os.getpid():
                process.kill()
                victims.append(process)
    psutil.wait_procs([process for process in victims if _is_child(process)], timeout=5)


def _is_child(process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        return process.ppid() == os.getpid()
    return False


def main(folder: str, cpus: int, driver: int, reply: int) -> None:
    try:
        os.write(reply, _start_ray(folder, cpus).encode())
        os.close(reply)
        # Children that the driver forked keep the pipe open, so its end is not the only sign.
        while os.getppid() == driver and not select.select([sys.stdin], [], [], 0.5)[0]:
            pass
    except BaseException:
        sys.excepthook(*sys.exc_info())
    finally:
        _kill_own_session()
        shutil.rmtree(folder, ignore_errors=True)
        sys.stderr.flush()
        os._exit(0)


if __name__ == "__main__":
    main(sys.argv[1], *map(int, sys.argv[2:]))
