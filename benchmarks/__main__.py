"""Runs each contender of each case in fresh processes, checks that the results are equal, and prints a table."""

import argparse
import json
import re
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import nullcontext
from importlib import import_module
from pathlib import Path
from typing import NamedTuple

from benchmarks.bucket import served
from benchmarks.case import Case
from benchmarks.data import Inputs

MODULES = ["benchmarks.maps", "benchmarks.fingerprints", "benchmarks.chains", "benchmarks.files", "benchmarks.training"]
# Rounds after the first are spent only on contenders that could still be the best peer.
CONTENDING = 2


class Result(NamedTuple):
    seconds: float
    process_seconds: float
    disk_bytes: int
    digest: str


def run_once(module: str, case: Case, contender: str, files: list[str], folder: Path) -> Result:
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        for given in [files[case.earlier]] if case.earlier else []:
            run_child(module, case, contender, given, scratch)
        return run_child(module, case, contender, files, scratch)


def run_child(module: str, case: Case, contender: str, files: list[str], scratch: str) -> Result:
    command = [sys.executable, "-m", "benchmarks.child", module, case.name, contender, scratch]
    began = time.perf_counter()
    done = subprocess.run(command, input=json.dumps(files), capture_output=True, text=True)
    elapsed = time.perf_counter() - began
    if done.returncode or "REPORT" not in done.stdout:
        sys.exit(f"{contender} failed on {case.name}:\n{done.stderr[-4000:]}")
    report = json.loads(done.stdout.rpartition("REPORT")[2].splitlines()[0])
    disk_bytes = sum(path.stat().st_size for path in Path(scratch).rglob("*") if path.is_file())
    return Result(report["seconds"], elapsed - report["check_seconds"], disk_bytes, report["digest"])


def measure(module: str, case: Case, files: list[str], options: argparse.Namespace) -> dict[str, Result]:
    runs: dict[str, list[Result]] = {name: [] for name in case.contenders if re.search(options.only, name)}
    for _ in range(options.rounds):
        peers = [judged(case, found[0]) for name, found in runs.items() if found and is_peer(name)]
        for name, found in runs.items():
            if not found or not is_peer(name) or judged(case, found[0]) < CONTENDING * min(peers):
                found.append(run_once(module, case, name, files, options.folder))
    digests = {name: {result.digest for result in found} for name, found in runs.items() if "floor" not in name}
    if len(set().union(*digests.values())) > 1:
        sys.exit(f"The results of {case.name} differ: {digests}")
    return {name: Result(*map(statistics.median_low, zip(*found, strict=True))) for name, found in runs.items()}


def is_ours(contender: str) -> bool:
    return contender.startswith("oncemap")


def is_peer(contender: str) -> bool:
    return not contender.startswith(("oncemap", "floor"))


def judged(case: Case, result: Result) -> float:
    return result.process_seconds if case.judged_by_process else result.seconds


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
    print("| Case | Contender | Seconds | Whole process | MB on disk | Best peer / this | Goal |")
    print("|---|---|--:|--:|--:|--:|--:|")
    for module in MODULES:
        for case in import_module(module).CASES:
            if not re.search(options.cases, case.name):
                continue
            files = sorted(map(str, inputs.folder_of(case.input).iterdir()))
            with served(files, options.folder) if case.in_bucket else nullcontext(files) as given:
                results = measure(module, case, given, options)
            best = min((judged(case, result) for name, result in results.items() if is_peer(name)), default=0)
            for name, result in results.items():
                verdict = f"{best / judged(case, result):.1f}x | {case.goal:g}x" if is_ours(name) and best else " | "
                figures = f"{result.seconds:.3g} | {result.process_seconds:.2f} | {result.disk_bytes / 1e6:.1f}"
                print(f"| {case.name} | {name} | {figures} | {verdict} |", flush=True)


if __name__ == "__main__":
    main()
