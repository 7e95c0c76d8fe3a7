import os
import re
import sys
import time
from itertools import combinations

import pytest

import oncemap
from oncemap import Dataset
from oncemap.cluster import connection, progress
from support import in_files, run_script

needs_two_cores = pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs two cores")


@pytest.fixture
def cluster():
    """This process's embedded Ray, as a cluster for other programs to join."""
    embedded = connection.start_embedded()
    return embedded.address(), embedded.variables


@pytest.mark.parametrize(
    "join",
    ["os.environ['RAY_ADDRESS'] = address", "oncemap.configure(address=address)", "import ray; ray.init(address)"],
)
def test_auto_joins_the_cluster_that_it_is_given(tmp_path, cluster, join):
    address, variables = cluster
    (tmp_path / "helper.py").write_text("def add(n): return n + 1")
    script = f"""
        import os, oncemap, psutil, helper
        address = {address!r}
        {join}
        os.remove("helper.py")
        ds = oncemap.Dataset.from_dict({{"n": [1]}})
        ds = ds.map(lambda row: {{"m": helper.add(row["n"]), "mode": os.environ["MODE"]}})
        print(ds[0], ds.stats()[-1].executor, psutil.Process().children())
    """
    done = run_script(script, tmp_path, ONCEMAP_EXECUTOR="auto", MODE="the driver's", **variables)
    assert done.stdout.splitlines()[-1] == """{'n': 1, 'm': 2, 'mode': "the driver's"} ray []"""


def test_a_cluster_that_lacks_the_programs_folder_or_variable_is_an_error(tmp_path, cluster):
    (tmp_path / "app").mkdir()
    (tmp_path / "app/stop.txt").touch()
    script = """
        import glob, oncemap, os
        ds = oncemap.Dataset.from_dict({"k": ["A"]})
        def setting(row):
            return {"v": os.environ.get("FOR_" + row["k"], "unset")}
        looking = [lambda row: {"v": os.path.exists("stop.txt")}, lambda row: {"v": glob.glob("*.txt")}, setting]
        for function in looking:
            for each in (ds, ds.lazy()):
                try:
                    print(list(each.map(function)))
                except RuntimeError as error:
                    print(str(error).partition(",")[0])
        print(ds.map(setting, depends_on=["FOR_A"])[0]["v"])
    """
    variables = {"ONCEMAP_EXECUTOR": "auto", "RAY_ADDRESS": cluster[0], "FOR_A": "set", **cluster[1]}
    assert run_script(script, tmp_path / "app", **variables).stdout.splitlines()[-7:] == [
        *["map(<lambda>) looked at 'stop.txt'"] * 2,
        *["map(<lambda>) looked at '.'"] * 2,
        *["map(setting) read the variable FOR_A"] * 2,
        "set",
    ]


def test_an_address_that_does_not_answer_is_a_quick_error(tmp_path, cluster):
    script = """
        import oncemap
        oncemap.Dataset.from_dict({"n": [1]}).map(lambda row: {})
    """
    done = run_script(script, tmp_path, check=False, ONCEMAP_EXECUTOR="auto", RAY_ADDRESS="127.0.0.1:9", **cluster[1])
    assert "ConnectionError: Nothing answers at the Ray address 127.0.0.1:9" in done.stderr


def timed(row, rank):
    began = time.monotonic()
    time.sleep(0.05)
    return {"pid": os.getpid(), "rank": rank, "began": began, "ended": time.monotonic()}


def overlapping(ds):
    return [(a, b) for a, b in combinations(ds, 2) if a["began"] < b["ended"] and b["began"] < a["ended"]]


@needs_two_cores
def test_a_lone_slow_block_uses_every_worker_and_ranks_do_not_clash():
    oncemap.configure(executor="ray")
    pairs = overlapping(Dataset.from_dict({"n": range(120)}).map(timed, with_rank=True, num_proc=2))
    assert pairs and all({a["rank"], b["rank"]} == {0, 1} and a["pid"] != b["pid"] for a, b in pairs)


def test_num_proc_caps_concurrency(tmp_path):
    oncemap.configure(executor="ray")
    ds = in_files(tmp_path / "data", *([{"n": n}] for n in range(8)))
    assert not overlapping(ds.map(timed, with_rank=True, num_proc=1))


class Model:
    def __init__(self, calls):
        self.calls = calls

    def __setstate__(self, state):
        vars(self).update(state)
        self.calls.note()

    def __call__(self, row):
        time.sleep(0.02)
        return {"pid": os.getpid()}


def test_the_function_is_loaded_once_per_worker(tmp_path, executor, calls):
    result = in_files(tmp_path / "data", *([{"n": n}] for n in range(40))).map(Model(calls))
    assert calls.take() == len(set(result["pid"]))


def test_a_crashed_task_is_run_again(tmp_path):
    oncemap.configure(executor="ray")

    def crash_once(row):
        try:
            os.mkdir(f"{tmp_path}/crashed")
        except FileExistsError:
            return {"m": row["n"]}
        os._exit(1)

    assert Dataset.from_dict({"n": [1, 2]}).map(crash_once)["m"] == [1, 2]


@pytest.mark.parametrize("is_terminal", [False, True])
def test_progress(capsys, monkeypatch, is_terminal):
    monkeypatch.setattr(progress, "_LINE_EVERY_SECONDS", 0.1)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: is_terminal)
    Dataset.from_dict({"n": range(24)}).map(lambda row: time.sleep(0.05), desc="napping")
    shown = capsys.readouterr().err
    assert re.search(r"napping: 100%.* 24\.0/24\.0.*\[\d\d:\d\d<00:00, +[\d.]+ ?(rows/s|s/ rows), 0% reused\]", shown)
    assert ("\r" in shown) == is_terminal
    oncemap.configure(progress=False)
    Dataset.from_dict({"n": range(12)}).map(lambda row: time.sleep(0.05))
    assert capsys.readouterr().err == ""


def test_what_a_script_defines_works_on_workers(tmp_path):
    (tmp_path / "shapes.py").write_text("class Box: size = 3")
    script = """
        import pickle, sys, typing, cachetools, jinja2, oncemap, rich.console, shapes
        Count = int
        class Row: n: "Count"
        @cachetools.cached({})
        def double(n): return 2 * n
        saved, template = pickle.dumps(shapes.Box()), jinja2.Template("n={{n}}")
        console = rich.console.Console(quiet=True)
        def fn(row):
            console.print(row["n"])
            found = [double(row["n"]), pickle.loads(saved).size, typing.get_type_hints(Row)["n"], template.render(row)]
            return {"v": str([*found, sys.argv[0], getattr(sys.modules["shapes"], "Box").size])}
        print(oncemap.Dataset.from_dict({"n": [1]}).map(fn, depends_on=[shapes])[0]["v"])
    """
    assert run_script(script, tmp_path, ONCEMAP_EXECUTOR="ray").stdout == "[2, 3, <class 'int'>, 'n=1', 'job.py', 3]\n"


def test_the_driver_survives_failures_beside_quick_tasks(tmp_path):
    # Ray aborts the process if a task is cancelled just as it ends.
    oncemap.configure(executor="ray")
    ds = in_files(tmp_path / "data", *([{"n": n}] for n in range(3)))
    for _ in range(200):
        with pytest.raises(ZeroDivisionError):
            ds.map(lambda row: row["n"] / 0)
