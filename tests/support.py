"""Helpers that the tests share."""

import json
import os
import socket
import subprocess
import sys
import textwrap
from contextlib import contextmanager, suppress
from pathlib import Path
from urllib.parse import urlencode
from urllib.request import urlopen

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import oncemap
from oncemap import paging
from oncemap.cache.journal import wait_for_notes

ROOT = Path(__file__).parent.parent


class Calls:
    """Counts in a file, so that calls in any process are seen."""

    def __init__(self, path):
        self.path = str(path)

    def note(self, count=1):
        with open(self.path, "ab") as file:
            file.write(b"." * count)

    def take(self):
        """The count since the last take."""
        if not os.path.exists(self.path):
            return 0
        count = os.path.getsize(self.path)
        os.unlink(self.path)
        return count


def is_there(path):
    """In a way that the cache does not see, to stand for a service that is up or down."""
    with suppress(FileNotFoundError):
        return bool(os.statvfs(path))
    return False


class Proxy:
    def __init__(self, server_port):
        port = free_port()
        self.options = {"endpoint_url": f"http://127.0.0.1:{port}"}
        command = [sys.executable, ROOT / "tools/slow_proxy.py", str(port), str(server_port)]
        self._process = subprocess.Popen(command, stdout=subprocess.PIPE)
        self._process.stdout.readline()

    def set(self, **settings):
        """Returns the requests since the last call."""
        wait_for_notes()
        with urlopen(f"{self.options['endpoint_url']}/_proxy?{urlencode(settings)}") as response:
            return json.load(response)

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self._process.kill()
        self._process.communicate()


@contextmanager
def small_pages():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(paging, "MANY_BLOCKS", 2)
        patch.setattr(paging, "PAGE_BLOCKS", 2)
        yield


def load_bytes(folder, kind, data, name=None, **options):
    path = Path(folder) / (name or f"data.{kind}")
    path.write_bytes(data.encode() if isinstance(data, str) else data)
    return oncemap.load_dataset(kind, data_files=path, split="train", **options)


def write_jsonl(path, rows):
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def in_files(folder, *blocks):
    """A dataset with one JSON Lines file, and so one block, for each list of rows."""
    folder = Path(folder)
    folder.mkdir(exist_ok=True)
    for number, rows in enumerate(blocks):
        write_jsonl(folder / f"{number:03}.jsonl", rows)
    return oncemap.load_dataset("json", data_files=str(folder / "*.jsonl"), split="train")


def write_parquet(path, columns, **options):
    pq.write_table(pa.table(columns), path, **options)
    return str(path)


def run_script(source, folder, name="job.py", check=True, **variables):
    """Runs Python source in a fresh process, in `folder`."""
    (Path(folder) / name).write_text(textwrap.dedent(source))
    environment = {**os.environ, "PYTHONDONTWRITEBYTECODE": "1", **variables}
    done = subprocess.run([sys.executable, name], cwd=folder, env=environment, capture_output=True, text=True)
    assert not check or done.returncode == 0, done.stdout + done.stderr
    return done


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def exactly(value):
    """For comparisons in which 1, 1.0 and True differ, and NaN equals itself."""
    return repr(value)


def make_tokenizer(words=("the", "film", "was", "good", "bad", "a", "##s", "plot")):
    from transformers import BertTokenizer

    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *words]
    return BertTokenizer(vocab={token: number for number, token in enumerate(tokens)})
