"""The command line: a small job, from `submit` to its end, on a local cluster that is up."""

import atexit
import json
import os
import subprocess
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

from benchmarks.case import Case, Place, Run

FUNCTION = "lambda batch: {'words': [text.count(' ') + 1 for text in batch['text']]}"
JOBS = {
    "oncemap": "import oncemap\nds = oncemap.load_dataset('parquet', data_files={files}, split='train')\n"
    "print('TOTAL', sum(ds.map({function}, batched=True)['words']))",
    "ray": "import ray.data\nds = ray.data.read_parquet({files}).map_batches({function})\n"
    "print('TOTAL', sum(row['words'] for row in ds.take_all()))",
    "nothing": "print('TOTAL', 0)",
}


def command(program: str, *words: object, **options: object) -> str:
    return subprocess.check_output([Path(sys.executable).with_name(program), *map(str, words)], text=True, **options)


def submitted(job: str, place: Place) -> Run:
    program = "oncemap" if job == "oncemap" else "ray"
    atexit.register(command, "oncemap", "cluster", "down")
    command("oncemap", "cluster", "up", "--nodes", 1, "--cpus", 2)
    variables = json.loads(command("oncemap", "cluster", "env", "--json"))
    os.environ.update({name: value for name, value in variables.items() if value is not None})
    (folder := place.scratch / "job").mkdir()
    (folder / "job.py").write_text(JOBS[job].format(files=place.files, function=FUNCTION))
    words = (
        ["submit", "job.py"]
        if program == "oncemap"
        else ["job", "submit", "--working-dir", ".", "--", "python", "job.py"]
    )

    def run() -> Callable[[], str]:
        output = command(program, *words, cwd=folder)
        return lambda: output.partition("TOTAL")[2].split()[0]

    return run


CASES = [
    Case(
        "submit a small job",
        "small",
        2,
        {
            "oncemap": partial(submitted, "oncemap"),
            "Ray Data": partial(submitted, "ray"),
            "floor: an empty job": partial(submitted, "nothing"),
        },
    )
]
