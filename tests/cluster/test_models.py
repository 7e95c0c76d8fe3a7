import os
import time

import pytest

import oncemap
from oncemap import Dataset, WorkerError
from oncemap.cluster.embedded import QUIET_VARIABLES
from support import in_files, run_script


class Scaler:
    column = "wrong"

    def __init__(self, built, path, column="n"):
        built.note()
        self.column = column
        with open(path) as file:
            self.factor = int(file.read())

    def __call__(self, row, rank, plus=0):
        time.sleep(0.02)
        return {"m": row.get(self.column) * self.factor + plus, "worker": f"{rank} {os.getpid()}"}


@pytest.mark.parametrize("lazy", [False, True])
def test_a_model_is_built_once_per_worker_and_never_for_a_hit(tmp_path, calls, executor, lazy):
    def run(blocks):
        in_files(tmp_path / "data", *([{"n": n}] for n in range(blocks)))
        ds = oncemap.load_dataset(tmp_path / "data", split="train", streaming=lazy)
        options = {"fn_constructor_args": [calls], "fn_constructor_kwargs": {"path": str(weights)}}
        rows = list(ds.map(Scaler, with_rank=True, concurrency=2, fn_kwargs={"plus": 1}, **options))
        return [row["m"] for row in rows], {row["worker"] for row in rows}

    (weights := tmp_path / "weights").write_text("2")
    rows, workers = run(12)
    assert rows == [2 * n + 1 for n in range(12)] and calls.take() == len(workers) <= 2
    assert len({worker[0] for worker in workers}) == len(workers) and {worker[0] for worker in workers} <= {"0", "1"}
    if executor == "inline" or not lazy:
        assert run(12)[0] == rows and calls.take() == 0
    if executor == "inline":
        weights.write_text("3")
        assert run(12)[0] == [3 * n + 1 for n in range(12)]


def test_a_model_that_counts_runs_in_order(calls):
    class Counter:
        def __init__(self):
            self.count = 0

        def __call__(self, row):
            self.count += 1
            return {"count": self.count}

    class Seen:
        def __init__(self):
            calls.note()
            self.seen = set()

        def __call__(self, row):
            return row["n"] not in self.seen and not self.seen.add(row["n"])

    ds = Dataset.from_dict({"n": [1, 2]}).repeat(2)
    with pytest.warns(UserWarning, match="carries `count`"):
        assert ds.map(Counter)["count"] == [1, 2, 3, 4]
    with pytest.warns(UserWarning, match="carries `seen`"):
        assert ds.filter(Seen)["n"] == [1, 2]
    calls.take()
    assert ds.filter(Seen)["n"] == [1, 2] and calls.take() == 0
    with pytest.raises(ValueError, match="a retry would meet"):
        ds.map(Counter, max_retries=1)


def test_a_version_does_not_hide_the_constructors_arguments():
    class Times:
        def __init__(self, factor):
            self.factor = factor

        def __call__(self, row):
            return {"m": row["n"] * self.factor}

    ds = Dataset.from_dict({"n": [1]})
    assert [ds.map(Times, fn_constructor_args=[factor], version="1")[0]["m"] for factor in (2, 3)] == [2, 3]


def test_a_constructor_that_kills_its_worker_is_not_blamed_on_rows():
    class TooLarge:
        def __init__(self):
            os._exit(1)

        def __call__(self, row):
            return {}

    oncemap.configure(executor="ray")
    with pytest.raises(WorkerError, match="constructor"):
        Dataset.from_dict({"n": range(100)}).map(TooLarge, on_error="skip")


def test_other_classes_are_still_functions_and_arguments_are_checked():
    assert Dataset.range(2).map(str).to_list() == ["0", "1"]
    ds = Dataset.from_dict({"n": [1]})
    for options, message in [
        ({"num_gpus": 1.5}, "whole number"),
        ({"memory": "lots"}, "memory"),
        ({"on_error": "no"}, "skip"),
    ]:
        with pytest.raises(ValueError, match=message):
            ds.map(lambda row: {}, **options)
    with pytest.raises(TypeError, match="need a class"):
        ds.map(lambda row: {}, fn_constructor_args=[1])
    with pytest.raises(FileNotFoundError, match="nowhere"):
        ds.map(Scaler, fn_constructor_args=[type("Quiet", (), {"note": int})(), "nowhere"], on_error="skip")


@pytest.mark.parametrize("options", [{"num_gpus": 64}, {"num_cpus": 10_000}, {"memory": "1000TB"}])
def test_resources_that_no_node_has_are_a_quick_error(options):
    oncemap.configure(executor="auto")
    with pytest.raises(WorkerError, match=f"No node has {next(iter(options))}=.*The most that a node has is"):
        Dataset.from_dict({"n": [1]}).map(lambda row: {}, **options)


def test_fractions_of_a_gpu_and_a_dying_actor(tmp_path):
    script = """
        import os, time, ray, oncemap
        from ray._private.node import Node
        Node.start_api_server = lambda *args, **kwargs: None
        ray.init("local", num_cpus=1, num_gpus=1, resources={"TPU": 0}, include_dashboard=False)
        class Model:
            def __call__(self, row, rank):
                if row["n"] == 0 and not os.popen("ls -d died 2>/dev/null").read():
                    os.mkdir("died"), os._exit(1)
                os.mkdir(f"{rank}-{row['n']}-{os.getpid()}")
                while len({name[0] for name in os.popen("ls").read().split() if "-" in name}) < 2:
                    time.sleep(0.05)
                return {"where": (rank, os.popen("echo $CUDA_VISIBLE_DEVICES").read().strip())}
        ds = oncemap.concatenate_datasets([oncemap.Dataset.from_dict({"n": [n]}) for n in range(6)])
        ds = ds.map(Model, with_rank=True, num_gpus=0.5)
        while ray.available_resources().get("GPU") != 1:
            time.sleep(0.05)
        print(sorted(set(map(tuple, ds["where"]))))
    """

    done = run_script(script, tmp_path, ONCEMAP_EXECUTOR="auto", RAY_AUTH_TOKEN="test", **QUIET_VARIABLES)
    assert done.stdout.splitlines()[-1] == "[(0, '0'), (1, '0')]"


def test_a_torch_model_that_the_driver_has_used():
    torch = pytest.importorskip("torch")
    model = torch.nn.Linear(256, 1)
    predict = lambda row: {"y": model(torch.full((256,), float(row["n"]))).item()}  # noqa: E731
    expected = [predict({"n": n})["y"] for n in range(8)]
    oncemap.configure(executor="ray")
    assert list(Dataset.from_dict({"n": range(8)}).map(predict, num_proc=2)["y"]) == pytest.approx(expected, abs=1e-5)
