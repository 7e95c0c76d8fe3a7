"""Runs one contender of one case in this process, and reports on the last line."""

import json
import sys
import time
from importlib import import_module
from pathlib import Path

from benchmarks.case import Place

if __name__ == "__main__":
    module, case_name, contender, scratch = sys.argv[1:]
    case = next(case for case in import_module(module).CASES if case.name == case_name)
    run = case.contenders[contender](Place(json.load(sys.stdin), Path(scratch)))
    began = time.perf_counter()
    check = run()
    ended = time.perf_counter()
    report = {"seconds": ended - began, "digest": check(), "check_seconds": time.perf_counter() - ended}
    print("\nREPORT", json.dumps(report), flush=True)
