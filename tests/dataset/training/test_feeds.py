"""What a loader reads from: lazy steps, mixtures, buckets and damaged caches."""

import os
import pickle
import random
import time
from collections import Counter
from itertools import islice
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import oncemap
from chains import LIKE_DATASETS, OURS_ONLY, chains, rows
from loaders import flat, global_batches, numbered, ranks
from oncemap import Dataset
from oncemap.cluster import machine
from support import in_files, write_parquet


def jitter(row, rng):
    return {"n": row["n"], "x": int(rng.integers(10**9))}


def test_a_random_map_draws_as_under_repeat_whatever_the_order_and_the_ranks(executor, calls, tmp_path):
    def counted(row, rng):
        calls.note()
        return jitter(row, rng)

    ds = numbered(*[6] * 8).lazy().random_map(counted, seed=1).map(lambda row, at: {"at": at}, with_indices=True)
    loaders = ranks(ds, 4, 2, shuffle=True, num_epochs=2, collate_fn=list)
    seen = [row for step in zip(*loaders, strict=True) for batch in step for row in batch]
    assert calls.take() == 96 and not (tmp_path / "cache/v1/objects").exists()
    expected = ds.repeat(2).to_list()
    assert [sorted(seen[at : at + 48], key=lambda row: row["n"]) for at in (0, 48)] == [expected[:48], expected[48:]]
    assert len({row["x"] for row in seen}) == 96


def test_draws_from_a_global_generator_follow_the_row_and_the_epoch():
    ds = numbered(10, 10).lazy().map(lambda row: {"x": random.random()})
    one, two = (global_batches(ranks(ds, 4 // n, n, shuffle=True, num_epochs=2), column="x") for n in (1, 2))
    assert one == two and len(set(flat(one))) == 40


def test_an_eager_random_map_gives_its_stored_rows_and_then_draws_anew(calls):
    def counted(row, rng):
        calls.note()
        return jitter(row, rng)

    ds = numbered(5, 5).random_map(counted, seed=1).rename_column("x", "y")
    calls.take()
    seen = flat(global_batches([ds.loader(5, num_epochs=2)], column="y"))
    assert calls.take() == 10 and seen == list(ds.repeat(2)["y"])
    assert flat(global_batches([pickle.loads(pickle.dumps(ds)).loader(5, num_epochs=2)], column="y")) == seen


def test_an_eager_shuffle_and_split_stay_as_they_are():
    train = numbered(50).seed(0).shuffle().take(20)
    for ds in (train, train.lazy().filter(lambda row: True)):
        assert set(flat(global_batches([ds.loader(5, shuffle=True, num_epochs=3)]))) == set(train["n"])


def test_a_stream_on_two_ranks_loses_nothing_to_read_ahead_and_replays_nothing(tmp_path, calls, executor):
    def doubled(row):
        calls.note()
        return {"n": 2 * row["n"]}

    def loaders(state=None):
        ds = oncemap.load_dataset("json", data_files=str(tmp_path / "in/*"), split="train", streaming=True)
        return ranks(ds.map(doubled), 1, 2, state)

    in_files(tmp_path / "in", *([{"n": n} for n in range(at, at + 8)] for at in (0, 8, 16, 24)))
    first = loaders()
    assert flat(global_batches(first, 10)) == list(range(0, 40, 2))
    calls.take()
    assert flat(global_batches(loaders(first[0].state_dict()))) == list(range(40, 64, 2))
    assert calls.take() == 12


def test_rays_workers_run_ahead_of_the_loop(calls):
    oncemap.configure(executor="ray")
    ds = numbered(500).lazy().map(lambda row: calls.note() or {"process": os.getpid()}, num_proc=1)
    batches = iter(ds.loader(2))
    taken = list(islice(batches, 6))
    assert os.getpid() not in flat(batch["process"] for batch in taken)
    ahead = 0
    # Each portion that is handed over starts the next, so whichever batch the loop is at, more is done or coming.
    for _ in range(200):
        if (ahead := ahead + calls.take()) > 12:
            break
        time.sleep(0.05)
    assert ahead > 12


def test_a_lazy_filter_after_a_random_map_resumes_in_epochs_of_differing_length(calls):
    def is_even(row):
        calls.note()
        return row["x"] % 2 == 0

    ds, options = numbered(20, 20).lazy().random_map(jitter, seed=0).filter(is_even), {"shuffle": True, "num_epochs": 3}
    (whole,) = ranks(ds, 4, 1, **options)
    expected = global_batches([whole], column="x")
    assert calls.take() == 120 and len(whole) == len(expected)
    assert sorted(flat(expected)) == sorted(row["x"] for row in ds.repeat(3))
    global_batches([whole], 8)
    resumed = global_batches(ranks(ds, 2, 2, whole.state_dict(), **options), column="x")
    assert list(map(set, resumed)) == list(map(set, expected[8:])) and calls.take() == 0


@settings(max_examples=25)
@given(chains(LIKE_DATASETS | OURS_ONLY, 3), st.booleans())
def test_any_plan_gives_a_loader_its_rows_also_in_a_copy(chain, is_lazy):
    ds = oncemap.concatenate_datasets([Dataset.from_list(rows(7, at)) for at in (0, 7)])
    ds = ds.lazy() if is_lazy else ds
    for name, k in chain:
        ds = (LIKE_DATASETS | OURS_ONLY)[name](oncemap, ds, k) if ds.take(1).to_list() else ds
    loaded = flat(pickle.loads(pickle.dumps(ds)).loader(3, collate_fn=list))
    assert [(row["n"], row["word"]) for row in loaded] == [(row["n"], row["word"]) for row in ds]


def test_errors_of_lazy_steps_name_the_row_and_keep_the_state():
    loader = numbered(30, 30).lazy().map(lambda row: {"x": 1 / (row["n"] - 41)}).loader(4, shuffle=True)
    seen = []
    with pytest.raises(ZeroDivisionError) as caught:
        seen.extend(loader)
    assert "failed on row 41" in caught.value.__notes__[0] and loader.state_dict()["position"] == 4 * len(seen)
    with pytest.raises(ValueError, match="materialize"):
        list(numbered(4).with_format("arrow").lazy().map(lambda row: row.take([0, 0])).loader(2))
    with pytest.raises(ValueError, match="num_epochs=None"):
        numbered(4).repeat().filter(lambda row: True).loader(2)


@pytest.mark.parametrize("is_mixed", [False, True])
def test_errors_of_lazy_steps_name_the_file(tmp_path, executor, is_mixed):
    in_files(tmp_path / "in", [{"n": 1}, {"n": 2}], [{"n": 3}])
    (tmp_path / "in/002.jsonl").write_text('{"n": 4}\n\n{"n": 0}\n')
    ds = in_files(tmp_path / "in").lazy()
    ds = Dataset.mix([Dataset.from_dict({"n": [7] * 5}), ds], [1, 1]).lazy() if is_mixed else ds
    ds = ds.map(lambda row: {"m": row["n"]}).map(lambda row: {"x": 1 / row["m"]})
    with pytest.raises(ZeroDivisionError) as caught:
        list(ds.loader(4, shuffle=True, collate_fn=list))
    assert "002.jsonl, line 3)" in caught.value.__notes__[0]


def test_a_repeat_is_one_long_epoch_with_a_new_order_in_each_pass():
    ds = numbered(6, 6).repeat().random_map(jitter, seed=0)
    (loader,) = ranks(ds, 4, 1, shuffle=True)
    seen = global_batches([loader], 6)
    assert sorted(flat(seen[:3])) == sorted(flat(seen[3:])) == list(range(12)) and seen[:3] != seen[3:]
    resumed = global_batches(ranks(ds, 2, 2, loader.state_dict(), shuffle=True), 3, "x")
    assert resumed == global_batches([loader], 9, "x")[6:]


@settings(max_examples=25)
@given(st.lists(st.tuples(st.integers(1, 40), st.integers(1, 7)), min_size=1, max_size=4))
def test_a_mix_is_grains(sources):
    grain = pytest.importorskip("grain")
    ranges = [(100 * at, 100 * at + size) for at, (size, _) in enumerate(sources)]
    weights = [1, *(weight for _, weight in sources[1:])]
    expected = list(grain.MapDataset.mix([grain.MapDataset.range(*each) for each in ranges], weights))
    mixed = Dataset.mix([Dataset.range(*each) for each in ranges], weights)
    ours = list(mixed)
    # Grain rounds its length in floats.
    assert ours[: len(expected)] == expected[: len(ours)] and abs(len(ours) - len(expected)) <= 1
    assert len(set(ours)) == len(ours) and flat(mixed.loader(5)) == ours


def test_a_long_mix_ends_where_its_loader_does():
    mixed = Dataset.mix([Dataset.range(30_000), Dataset.range(10**6, 10**6 + 12_345)], [0.7, 0.3])
    assert list(mixed) == np.concatenate(list(mixed.loader(4096))).tolist() and len(mixed.materialize()) == 41_150


def test_a_mix_keeps_its_weights_goes_through_each_source_and_resumes(executor):
    small = Dataset.from_dict({"n": range(-6, 0), "only": ["here"] * 6})
    ds = Dataset.mix([numbered(*[9] * 8).lazy().random_map(jitter, seed=0), small], [3, 1])
    (whole,), options = ranks(ds, 8, 1, shuffle=True, num_epochs=4), {"shuffle": True, "num_epochs": 4}
    expected = global_batches([whole])
    assert all(sum(n < 0 for n in batch) == 2 for batch in expected)
    assert Counter(flat(expected)) == dict.fromkeys(range(72), 1) | dict.fromkeys(range(-6, 0), 4)
    assert all(set(batch) == {"n", "x", "only"} for batch in islice(whole, 4))
    assert global_batches(ranks(ds, 4, 2, whole.state_dict(), **options)) == expected[4:]
    with pytest.raises(ValueError, match="weights"):
        Dataset.mix([numbered(*[9] * 8), small], [1, 1]).loader(8, **options).load_state_dict(whole.state_dict())


def test_steps_after_a_mix_see_the_larger_dataset_in_full_over_the_epochs():
    mixed = Dataset.mix([numbered(20, 20), Dataset.from_dict({"n": range(-7, 0)})], [2, 1])
    expected = flat(global_batches([mixed.loader(4, num_epochs=3)]))
    assert set(expected) == set(range(-7, 40)) and list(mixed.repeat(3)["n"]) == expected
    assert flat(global_batches([mixed.map(lambda batch: batch, batched=True).loader(4, num_epochs=3)])) == expected
    even = Dataset.mix([numbered(40), Dataset.from_dict({"n": [-1] * 40})])
    assert 10 < flat(global_batches([even.loader(1, shuffle=True, rank=0, world_size=2)])).count(-1) < 30
    with pytest.raises(ValueError, match="differing transforms"):
        Dataset.mix([numbered(3).with_transform(dict), numbered(3)])


def test_a_rank_that_never_draws_on_a_source_goes_on():
    ds = Dataset.mix([numbered(3).repeat().map(lambda row: row), numbered(3).repeat().map(lambda row: {"n": -1})])
    assert set(flat(global_batches([ds.loader(1, rank=1, world_size=2)], 300))) == {-1}


def test_a_lost_object_is_made_again(tmp_path):
    ds = in_files(tmp_path / "in", *([{"n": n}] * 5 for n in range(4))).map(lambda row: {"n": row["n"] + 10**6})
    Path(ds.cache_files[2]["filename"]).unlink()
    assert sorted(flat(global_batches([ds.loader(3, shuffle=True)]))) == sorted([10**6 + n for n in range(4)] * 5)


@pytest.mark.parametrize("is_cached", [True, False])
def test_a_host_downloads_its_share_once_and_not_what_is_behind_it(is_cached, bucket, s3, proxy, tmp_path, monkeypatch):
    blocks, salt = 32, random.getrandbits(40)
    for file in range(blocks):
        path = write_parquet(tmp_path / "part", {"n": range(salt + 100 * file, salt + 100 * file + 100)})
        s3.put_file(path, f"{bucket}/in/{file:02}.parquet")
    oncemap.configure(cache=f"{bucket}/cache", storage_options=proxy.options)
    ds = oncemap.load_dataset("parquet", data_files=f"{bucket}/in/*", split="train")
    ds = ds.map(lambda row: {"n": row["n"] - salt}).filter(lambda row: row["n"] >= 0) if is_cached else ds

    def downloads(host, loader):
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / host))
        proxy.set()
        seen = flat(global_batches([loader]))
        requests = proxy.set()
        assert all(request.startswith("GET") for request in requests)
        return seen, requests

    options = {"shuffle": True, "shuffle_blocks": 16, "num_epochs": 3}
    seen, requests = downloads("first", ds.loader(10, rank=1, world_size=4, **options))
    # Parquet's footer is a request of its own.
    assert (
        len(seen) == 3 * 800 and len(set(requests)) == blocks // 4 and max(Counter(requests).values()) <= 2 - is_cached
    )
    loader = ds.loader(10, rank=2, world_size=4)
    loader.load_state_dict(loader.state_dict() | {"position": 3000})
    seen, requests = downloads("second", loader)
    assert len(seen) == 50 and len(set(requests)) <= 2


def test_a_split_keeps_its_rows_in_later_epochs():
    splits = Dataset.range(40).seed(0).shuffle().train_test_split(0.25)
    assert set(splits["train"].repeat(3)) == set(range(40)) - set(splits["test"])
    lazy = numbered(40).lazy().shuffle(0, buffer_size=20).train_test_split(0.25, seed=1)
    seen = {int(n) for batch in lazy["train"].loader(5, num_epochs=3) for n in batch["n"]}
    assert seen == set(range(40)) - {row["n"] for row in lazy["test"]}
    drawn = Dataset.range(4).random_map(lambda n, rng: rng.random(), seed=0).train_test_split(1, seed=0)
    assert len(set(drawn["train"].repeat(2))) == 6


def test_a_repeated_mix_uses_up_a_shuffled_dataset_before_any_row_comes_again():
    mixed = Dataset.mix([Dataset.range(20).seed(0).shuffle(), Dataset.range(100, 106)]).repeat(7)
    drawn = [n for n in mixed if n < 100]
    assert sorted(drawn[:20]) == sorted(drawn[20:40]) == list(range(20)) and drawn[:20] != drawn[20:40]


@pytest.mark.filterwarnings("error::UserWarning")
def test_a_shuffle_that_would_not_fit_the_containers_memory_names_one_that_does(tmp_path, monkeypatch):
    (limit := tmp_path / "memory.max").write_text("400000000\n")
    monkeypatch.setattr(machine, "_MEMORY_LIMITS", [limit])
    ds = oncemap.concatenate_datasets([Dataset.from_dict({"text": ["x" * 1000] * 10_000})] * 64)
    with pytest.raises(UserWarning, match=r"0\.6 GB at a time.* shuffle_blocks=19 "):
        next(iter(ds.loader(4, shuffle=True)))
    for options in ({"shuffle_blocks": 19}, {"rank": 0, "world_size": 2}, {"shuffle": False}):
        assert len(next(iter(ds.loader(4, **{"shuffle": True} | options)))["text"]) == 4
