"""The embedded Ray, seen from outside the program that starts it."""

import json
import os
import signal
import subprocess
import sys
import textwrap
import time

import psutil
import pytest

from support import run_script

# Every Python process of the program loads this first.
SPY = """
import os, sys

def log(line):
    with open(os.environ["SPY_LOG"], "a") as file:
        file.write(line + "\\n")

def audit(event, arguments):
    if event in ("socket.connect", "socket.sendto") and isinstance(arguments[1], tuple):
        host = arguments[1][0]
    elif event in ("socket.getaddrinfo", "socket.gethostbyname"):
        host = arguments[0]
    elif event == "import" and arguments[0].endswith("usage_stats_head"):
        return log("cloud detection loaded")
    else:
        return
    if host not in ("127.0.0.1", "::1", "localhost", None):
        log(f"contact {host}")
        raise OSError("The test allows loopback only.")

sys.addaudithook(audit)
log("started " + " ".join(os.path.basename(word) for word in sys.orig_argv[1:4]))
"""

WAITING_JOB = """
import json, os, signal, sys
{preamble}
import oncemap
hook = sys.excepthook
pids = oncemap.Dataset.from_dict({{"n": [1]}}).map(lambda row: {{"pid": os.getpid()}})["pid"]
print(json.dumps({{
    "worker": pids[0],
    "handlers kept": sys.excepthook is hook and signal.getsignal(signal.SIGTERM) is signal.SIG_DFL,
    "token in environment": "RAY_AUTH_TOKEN" in os.environ,
}}), flush=True)
sys.stdin.readline()
"""


def is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@pytest.mark.parametrize(
    ("ending", "preamble"), [("exit", ""), (signal.SIGKILL, "import ray"), (signal.SIGTERM, "")], ids=str
)
def test_it_is_quiet_and_leaves_nothing(tmp_path, ending, preamble):
    for folder in ("spy", "home"):
        (tmp_path / folder).mkdir()
    (tmp_path / "spy" / "sitecustomize.py").write_text(SPY)
    (tmp_path / "job.py").write_text(textwrap.dedent(WAITING_JOB.format(preamble=preamble)))
    variables = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")}
    variables |= {"HOME": f"{tmp_path}/home", "PYTHONPATH": f"{tmp_path}/spy", "SPY_LOG": f"{tmp_path}/spy.log"}
    with subprocess.Popen(
        [sys.executable, "job.py"],
        cwd=tmp_path,
        env=variables | {"ONCEMAP_EXECUTOR": "ray"},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
    ) as job:
        report = json.loads(job.stdout.readline() or pytest.fail(job.stderr.read().decode()))
        family = [psutil.Process(job.pid), *psutil.Process(job.pid).children(recursive=True)]
        sockets = [each for process in family if is_alive(process) for each in process.net_connections()]
        folder = next(word for process in family[1:2] for word in process.cmdline() if "/oncemap-" in word)
        if ending != "exit":
            job.send_signal(ending)
        errors = job.communicate(b"\n")[1].decode()

    assert report["worker"] in {process.pid for process in family[1:]}
    assert report["handlers kept"] and not report["token in environment"]
    assert sum(each.status == psutil.CONN_LISTEN for each in sockets) >= 3
    assert {each.laddr.ip.removeprefix("::ffff:") for each in sockets} == {"127.0.0.1"}
    deadline = time.monotonic() + 30
    while any(map(is_alive, family)) and time.monotonic() < deadline:
        time.sleep(0.05)
    assert not [process for process in family if is_alive(process)]
    assert not os.path.exists(folder) and not os.listdir(tmp_path / "home")
    log = (tmp_path / "spy.log").read_text().splitlines()
    assert any("worker.py" in line for line in log), "The spy did not reach Ray's processes."
    assert [line for line in log if not line.startswith("started") or "dashboard.py" in line] == []
    assert "Traceback" not in errors and "***" not in errors


def test_auto_starts_ray_only_for_work_that_is_worth_it(tmp_path):
    if len(os.sched_getaffinity(0)) < 2:
        pytest.skip("One core has nothing to gain from Ray.")
    script = """
        import os, sys, time, oncemap
        driver = os.getpid()
        def slow_in_the_driver(row):
            time.sleep(0.05 * (os.getpid() == driver))
            return {"inline": os.getpid() == driver}
        ds = oncemap.Dataset.from_dict({"n": range(20_000)})
        print(ds.map(lambda row: {"m": row["n"]}).stats()[-1].executor, "ray" in sys.modules)
        result = ds.map(slow_in_the_driver)
        print(result.stats()[-1].executor, result[0], result[-1])
    """
    assert run_script(script, tmp_path, ONCEMAP_EXECUTOR="auto").stdout.splitlines() == [
        "inline False",
        "ray {'n': 0, 'inline': True} {'n': 19999, 'inline': False}",
    ]
