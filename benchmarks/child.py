"""Runs one contender of one case in this process, and reports on the last line."""

import json
import os
import sys
import time
from importlib import import_module
from pathlib import Path

from benchmarks.case import Place


def requests_since_last_asked() -> int:
    if not case.in_bucket:
        return 0
    import_module("oncemap.cache.journal").wait_for_notes()
    return int(import_module("benchmarks.bucket").count_requests())


if __name__ == "__main__":
    module, case_name, contender, scratch = sys.argv[1:]
    case = next(case for case in import_module(module).CASES if case.name == case_name)
    cache = f"s3://benchmark/{os.path.basename(scratch)}" if case.shares_cache else f"{scratch}/oncemap"
    run = case.contenders[contender](Place(json.loads(Path(scratch, "files.json").read_text()), Path(scratch), cache))
    requests_since_last_asked()
    began = time.time()
    check = run()
    ended = time.time()
    memory = import_module("psutil").Process().memory_info()
    report = {"seconds": ended - began, "ended": ended, "own_bytes": memory.rss - memory.shared}
    report |= {"requests": requests_since_last_asked(), "digest": check(), "check_seconds": time.time() - ended}
    print("\nREPORT", json.dumps(report), flush=True)
