"""Random chains of operations give the rows of the real peers, and the same rows however they are run."""

from itertools import pairwise

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import oncemap
from chains import LIKE_DATASETS, OURS_ONLY, chains, rows
from oncemap import Dataset, transforms
from support import exactly, in_files

sizes = st.lists(st.integers(3, 7), min_size=1, max_size=3)


def load(folder, block_sizes):
    starts = [sum(block_sizes[:at]) for at in range(len(block_sizes))]
    return in_files(folder / "data", *map(rows, block_sizes, starts))


@settings(max_examples=150)
@given(chains(LIKE_DATASETS, 5), sizes)
def test_like_datasets(tmp_path_factory, chain, block_sizes):
    hf = pytest.importorskip("datasets")
    ours, theirs = load(tmp_path_factory.mktemp("chain"), block_sizes), hf.Dataset.from_list(rows(sum(block_sizes)))
    for name, k in chain:
        # `datasets` refuses or mishandles several operations on one row or none, and on columns of nulls.
        if len(theirs) < 2 or set(theirs["maybe"]) == {None}:
            break
        ours, theirs = LIKE_DATASETS[name](oncemap, ours, k), LIKE_DATASETS[name](hf, theirs, k)
        assert exactly(ours.to_list()) == exactly(list(theirs)), name


@settings(max_examples=70)
@given(chains(LIKE_DATASETS | OURS_ONLY, 4), sizes, st.sampled_from(["inline", "inline", "ray"]))
@example([("filter", 0), ("map", 1), ("map with indices", 0), ("random map", 1), ("repeat", 0)], [7, 5], "ray")
def test_eager_and_lazy_cold_and_warm_anywhere(tmp_path_factory, chain, block_sizes, executor):
    folder = tmp_path_factory.mktemp("chain")

    def run(cache, executor, is_lazy):
        oncemap.configure(cache=folder / cache, executor=executor)
        ds = load(folder, block_sizes)
        ds = ds.lazy() if is_lazy else ds
        for name, k in chain:
            if not ds.take(1).to_list():
                break
            ds = (LIKE_DATASETS | OURS_ONLY)[name](oncemap, ds, k)
        return ds

    expected = run("first", "inline", False).to_list()
    assert run("first", executor, True).to_list() == expected
    lazy = run("second", executor, True)
    assert lazy.to_list() == expected
    assert lazy.materialize().to_list() == run("second", executor, False).to_list() == expected


def grain_operations(grain):
    class Add(grain.transforms.Map):
        def map(self, element):
            return {"x": element["x"] + 1, "pair": (element["x"], [1.5, 2.5])}

    class Draw(grain.transforms.RandomMap):
        def random_map(self, element, rng):
            return {"x": element["x"] + int(rng.integers(1000)), "noise": rng.normal(size=2).astype("float32")}

    class Index(grain.transforms.MapWithIndex):
        def map_with_index(self, index, element):
            return {"x": element["x"] * 2 + index}

    class Odd(grain.transforms.Filter):
        def filter(self, element):
            return element["x"] % 2

    class Twice(grain.experimental.FlatMapTransform):
        max_fan_out = 2

        def flat_map(self, element):
            return [element] * (element["x"] % 3)

    return {
        "map": lambda ds, k: ds.apply(Add()),
        "random map": lambda ds, k: ds.apply([Draw()]),
        "own seed": lambda ds, k: ds.random_map(Draw(), seed=k),
        "index": lambda ds, k: ds.map_with_index(Index()),
        "repeat": lambda ds, k: ds.repeat(2),
        "reseed": lambda ds, k: ds.seed(k),
        "filter": lambda ds, k: ds.apply(Odd()),
        "flat map": lambda ds, k: ds.apply(Twice()),
    }


@settings(max_examples=60)
@given(
    chains(["map", "random map", "own seed", "index", "repeat", "reseed"], 5),
    # Positions have holes in Grain after these, so nothing that uses positions follows them.
    st.lists(st.sampled_from(["filter", "flat map", "map"]), max_size=2),
    sizes,
    st.booleans(),
)
def test_like_grain(tmp_path_factory, chain, tail, block_sizes, is_lazy):
    grain = pytest.importorskip("grain")
    operations, elements = grain_operations(grain), [{"x": x} for x in range(sum(block_sizes))]
    starts = [sum(block_sizes[:at]) for at in range(len(block_sizes) + 1)]
    ours = in_files(tmp_path_factory.mktemp("grain"), *(elements[a:b] for a, b in pairwise(starts)))
    ours, theirs = (ours.lazy() if is_lazy else ours).seed(42), grain.MapDataset.source(elements).seed(42)
    for name, k in chain + [(name, 0) for name in tail]:
        ours, theirs = operations[name](ours, k), operations[name](theirs, k)
    theirs = theirs.to_iter_dataset(grain.ReadOptions(0, 0))
    assert exactly(list(ours)) == exactly(list(theirs))
    batch = grain.transforms.Batch(4, drop_remainder=is_lazy)
    batches = [[dict(sorted(each.items())) for each in ds.apply(batch)] for ds in (ours, theirs)]
    assert exactly(batches[0]) == exactly(batches[1])


def test_grains_published_numbers():
    draw = transforms.RandomMap(lambda element, rng: int(rng.integers(100_000)))
    assert list(Dataset.range(4).seed(42).apply(draw)) == [21385, 44460, 33276, 14281]
