"""Runs each contender of each case in fresh processes, checks that the results are equal, and prints a table."""

import argparse
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import nullcontext, suppress
from importlib import import_module
from pathlib import Path

import psutil

from benchmarks.bucket import served
from benchmarks.case import Case
from benchmarks.data import Inputs
from benchmarks.memory import private_bytes
from benchmarks.results import Measured, Result, kind_of, save

MODULES = [
    f"benchmarks.{name}" for name in ("maps", "fingerprints", "chains", "files", "training", "matrix", "commands")
]
# Rounds after the first are spent only on contenders that could still be the best peer.
CONTENDING = 1.5
SAMPLING_SECONDS = 0.2


def run_once(module: str, case: Case, contender: str, files: list[str], folder: Path) -> tuple[Result, str]:
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        for given in [files[case.earlier]] if case.earlier else []:
            run_child(module, case, contender, given, scratch)
        return run_child(module, case, contender, files, scratch)


def run_child(module: str, case: Case, contender: str, files: list[str], scratch: str) -> tuple[Result, str]:
    """And the digest of its rows."""
    command = [sys.executable, "-m", "benchmarks.child", module, case.name, contender, scratch]
    models = os.environ.get("HF_HOME") or os.path.expanduser("~/.cache/huggingface")
    variables = os.environ | {"XDG_CACHE_HOME": scratch, "HF_HOME": models}
    (listed := Path(scratch, "files.json")).write_text(json.dumps(files))
    began, samples = time.time(), []
    with subprocess.Popen(command, env=variables, text=True, stdout=-1, stderr=-1) as child:
        while child.returncode is None:
            try:
                out, err = child.communicate(timeout=SAMPLING_SECONDS)
            except subprocess.TimeoutExpired:
                with suppress(psutil.Error):
                    process = psutil.Process(child.pid)
                    samples.append((time.time(), sum(map(private_bytes, [process, *process.children(recursive=True)]))))
    elapsed = time.time() - began
    listed.unlink()
    if child.returncode or "REPORT" not in out:
        sys.exit(f"{contender} failed on {case.name}:\n{err[-4000:]}")
    report = json.loads(out.rpartition("REPORT")[2].splitlines()[0])
    peak = max([report["own_bytes"], *(size for at, size in samples if at < report["ended"])])
    disk_bytes = sum(path.stat().st_size for path in Path(scratch).rglob("*") if path.is_file())
    result = Result(report["seconds"], elapsed - report["check_seconds"], peak, disk_bytes, report["requests"])
    return result, report["digest"]


def measure(module: str, case: Case, files: list[str], options: argparse.Namespace) -> Measured:
    runs: dict[str, list[Result]] = {name: [] for name in case.contenders if re.search(options.only, name)}
    measured, digests = Measured(case.name, case.goal, case.judged_by_process, {}), {}
    for _ in range(options.rounds):
        best = measured.best("peer")
        for name, found in runs.items():
            if best and kind_of(name) == "peer" and measured.seconds(name) > CONTENDING * measured.seconds(best):
                continue
            result, digest = run_once(module, case, name, files, options.folder)
            found.append(result)
            measured.results[name] = Result(*map(statistics.median_low, zip(*found, strict=True)))
            digests |= {} if kind_of(name) == "floor" else {digest: name}
    if len(digests) > 1:
        sys.exit(f"The results of {case.name} differ: {digests}")
    return measured


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("cases", nargs="?", default="", help="a regular expression for the names of cases")
    parser.add_argument("--only", default="", help="a regular expression for the names of contenders")
    parser.add_argument("--text", type=Path, help="JSON Lines with a `text` field; by default words are generated")
    parser.add_argument("--scale", type=float, default=1.0, help="multiplies the number of rows")
    parser.add_argument("--rounds", type=int, default=3, help="the median of this many is shown")
    parser.add_argument("--folder", type=Path, default=Path("build/benchmarks"), help="for inputs and results")
    options = parser.parse_args()
    options.folder = options.folder.resolve()
    inputs = Inputs(options.folder, options.text, options.scale)
    print("| Case | Contender | Seconds | Whole process | Peak MB | MB on disk | Requests | Best peer / this |")
    print("|---|---|--:|--:|--:|--:|--:|--:|")
    for module in MODULES:
        for case in import_module(module).CASES:
            if not re.search(options.cases, case.name):
                continue
            files = sorted(map(str, inputs.folder_of(case.input).iterdir()))
            with served(files, options.folder) if case.in_bucket else nullcontext(files) as given:
                measured = measure(module, case, given, options)
            save(options.folder, measured)
            for name, result in measured.results.items():
                ratio = measured.ratio(name) if kind_of(name) == "oncemap" else None
                sizes = f"{result.peak_bytes / 1e6:.0f} | {result.disk_bytes / 1e6:.1f} | {result.requests}"
                figures = f"{result.seconds:.3g} | {result.process_seconds:.2f} | {sizes}"
                print(f"| {case.name} | {name} | {figures} | {f'{ratio:.1f}x' if ratio else ''} |", flush=True)


if __name__ == "__main__":
    main()
