"""`auto` without a cluster, on jobs that are too short for Ray."""

import os
import shutil
import time

import psutil
import pytest

from support import run_script

pytestmark = pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="One core has nothing to gain from helpers.")

# Slow in the driver alone, so that the job moves over however long a helper takes to start.
PREAMBLE = """
import os, signal, sys, time, warnings, oncemap
warnings.simplefilter("ignore")
driver, ds = os.getpid(), oncemap.Dataset.from_dict({"n": range(3000)})
def where(row):
    time.sleep(0.02 * (os.getpid() == driver))
    return {"process": os.getpid()}
"""


def test_steps_streams_errors_and_deaths(tmp_path):
    script = """
first = ds.map(lambda row: where(row) | {"m": -row["n"]})
print(first.stats()[-1].executor, first["m"] == [-n for n in range(3000)], first[-1]["process"] != driver)

os.environ["LATE"] = "set"
lazy = ds.lazy().map(lambda row: where(row) | {"late": os.environ["LATE"], "m": row["n"]})
rows = [row for batch in lazy.loader(4, collate_fn=list) for row in batch]
print([row["m"] for row in rows] == list(range(3000)), rows[-1]["late"], rows[-1]["process"] != driver)

class Own(Exception): pass
def failing(row):
    if row["n"] == 2990:
        raise Own
    return where(row)
try:
    ds.map(failing)
except Own as error:
    print(error.__notes__[0].splitlines()[0])

def deadly(row):
    if row["n"] == 2999 and os.getpid() != driver and not os.path.exists("died"):
        os.mkdir("died")
        os.kill(os.getpid(), signal.SIGKILL)
    return where(row)
print(len(ds.map(deadly, version="1")), os.path.exists("died"), "ray" in sys.modules)
"""
    done = run_script(PREAMBLE + script, tmp_path, ONCEMAP_EXECUTOR="auto", ONCEMAP_PROGRESS="0")
    expected = ["processes True True", "True set True", "map(failing) failed on row 2,990.", "3000 True False"]
    assert done.stdout.splitlines() == expected and not done.stderr


@pytest.mark.parametrize("ending", ["sys.exit()", "os.kill(driver, signal.SIGKILL)"])
def test_helpers_end_with_the_program(ending, tmp_path):
    script = f"""
rows = iter(ds.lazy().map(lambda row: where(row) | {{"m": row["n"]}}).loader(4, num_epochs=None))
print(next(batch["process"][0] for batch in rows if batch["process"][0] != driver), flush=True)
{ending}
"""
    done = run_script(PREAMBLE + script, tmp_path, check=False, ONCEMAP_EXECUTOR="auto")
    deadline = time.monotonic() + 10
    while psutil.pid_exists(int(done.stdout)) and psutil.Process(int(done.stdout)).status() != "zombie":
        assert time.monotonic() < deadline
        time.sleep(0.05)
    assert not done.stderr


@pytest.mark.parametrize("program", ["/missing/python", shutil.which("false")])
def test_the_driver_goes_on_if_no_helper_starts(program, tmp_path):
    script = f"""
sys.executable = {program!r}
done = ds.take(100).map(where)
print(done.stats()[-1].executor, set(done["process"]) == {{driver}}, "oncemap.cluster.helper_pool" in sys.modules)
"""
    done = run_script(PREAMBLE + script, tmp_path, ONCEMAP_EXECUTOR="auto", ONCEMAP_PROGRESS="0")
    assert done.stdout == "inline True True\n" and not done.stderr


def test_helpers_round_and_log_as_the_program_does(tmp_path):
    script = """
import decimal, enum, logging
Kind = enum.StrEnum('Kind', 'A')
logging.basicConfig(filename="log", level=logging.INFO)
decimal.getcontext().rounding, log = decimal.ROUND_HALF_UP, logging.getLogger("job")
def rounded(row):
    log.info("row %s", row["n"], extra={"output": sys.stdout, "kind": Kind.A})
    log.debug("unwanted")
    return where(row) | {"m": int(decimal.Decimal("2.5").quantize(1))}
done = ds.map(rounded)
print(done.stats()[-1].executor, set(done["m"]), sorted(int(line.split()[1]) for line in open("log")) == ds["n"])
"""
    done = run_script(PREAMBLE + script, tmp_path, ONCEMAP_EXECUTOR="auto", ONCEMAP_PROGRESS="0")
    assert done.stdout == "processes {3} True\n" and not done.stderr


def test_hashes_and_late_settings_are_the_programs(tmp_path):
    script = """
LABELS = set("abcdefgh")
def distinct(function):
    return {str(value) for value in ds.map(lambda row: where(row) | {"v": function()}, desc="")["v"]}

ds.map(where)
os.environ.update(TZ="JST-9", CUDA_VISIBLE_DEVICES="3")
time.tzset()
print(distinct(lambda: f"{time.localtime(0).tm_hour} {os.environ.get('CUDA_VISIBLE_DEVICES')}"))
ds = ds.take(40)
for function in (lambda: hash("a"), lambda: list(LABELS).index("a"), lambda: [*enumerate(LABELS)][0][1]):
    print(len(distinct(function)))
"""
    assert run_script(PREAMBLE + script, tmp_path, ONCEMAP_EXECUTOR="auto").stdout.split("\n") == [
        "{'9 3'}",
        *"111",
        "",
    ]
