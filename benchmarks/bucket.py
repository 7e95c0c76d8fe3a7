"""MinIO on this machine, behind a proxy that makes it as far away as a real bucket."""

import json
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from unittest.mock import patch
from urllib.request import urlopen

DELAY_SECONDS = 0.03
_ACCOUNT = {"AWS_ACCESS_KEY_ID": "benchmark", "AWS_SECRET_ACCESS_KEY": "benchmark", "AWS_REGION": "us-east-1"}


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


def _start(stack: ExitStack, command: list[object], ready_url: str, **variables: str) -> None:
    quiet = subprocess.DEVNULL
    process = stack.enter_context(
        subprocess.Popen(list(map(str, command)), env=os.environ | variables, stdout=quiet, stderr=quiet)
    )
    stack.callback(process.kill)
    while process.poll() is None:
        with suppress(OSError), urlopen(ready_url):
            return
        time.sleep(0.1)
    sys.exit(f"{command[0]} did not start.")


def count_requests() -> int:
    """Since the last call."""
    with urlopen(f"{os.environ['AWS_ENDPOINT_URL']}/_proxy?delay={DELAY_SECONDS}") as response:
        return len(json.load(response))


@contextmanager
def served(files: list[str], folder: Path) -> Iterator[list[str]]:
    """Gives the files' URLs, and sets the AWS_* variables."""
    import s3fs

    minio = shutil.which("minio") or sys.exit("The bucket cases need `minio` on PATH; conda-forge has minio-server.")
    server, proxy = f"127.0.0.1:{_free_port()}", f"http://127.0.0.1:{(proxy_port := _free_port())}"
    with ExitStack() as stack:
        data = stack.enter_context(tempfile.TemporaryDirectory(dir=folder))
        account = {"MINIO_ROOT_USER": "benchmark", "MINIO_ROOT_PASSWORD": "benchmark", "MINIO_UPDATE": "off"}
        _start(stack, [minio, "server", data, "--address", server], f"http://{server}/minio/health/cluster", **account)
        script = Path(__file__).parent.parent / "tools/slow_proxy.py"
        _start(
            stack, [sys.executable, script, proxy_port, server.split(":")[1]], f"{proxy}/_proxy?delay={DELAY_SECONDS}"
        )
        stack.enter_context(patch.dict(os.environ, _ACCOUNT, AWS_ENDPOINT_URL=proxy))
        client = s3fs.S3FileSystem(endpoint_url=f"http://{server}")
        client.mkdir("benchmark")
        client.put(files, urls := [f"s3://benchmark/input/{Path(file).name}" for file in files])
        yield urls
