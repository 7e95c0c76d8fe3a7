"""The order of a loader's rows, its division among ranks, and resuming."""

import json
import shutil
import tracemalloc
from collections import Counter
from itertools import islice

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import oncemap
from loaders import flat, global_batches, numbered, ranks
from oncemap import Dataset, IndexSampler, ShardOptions
from support import in_files, write_parquet

pytestmark = pytest.mark.filterwarnings("ignore:An epoch has")

SIZES = st.lists(st.integers(1, 9), min_size=1, max_size=24)
ORDERS = st.fixed_dictionaries(
    {
        "shuffle": st.sampled_from([True, True, False]),
        "seed": st.integers(0, 2**70),
        "shuffle_blocks": st.sampled_from([4, 8, 17, 128]),
        "group_by_length": st.sampled_from([None, None, "n"]),
    }
)


@settings(max_examples=60)
@given(SIZES, ORDERS, st.integers(1, 4), st.integers(1, 4), st.integers(1, 2), st.booleans())
def test_the_ranks_divide_one_global_order(sizes, order, batch_size, world_size, epochs, drops):
    ds, total, size = numbered(*sizes), sum(sizes), batch_size * world_size
    options = order | {"num_epochs": epochs, "drop_remainder": drops}
    alone, loaders = global_batches(ranks(ds, size, 1, **options)), ranks(ds, batch_size, world_size, **options)
    together, steps = global_batches(loaders), total // size if drops else -(-total // size)
    assert len(together) == len(loaders[-1]) == steps * epochs
    for mine, theirs in zip(together, alone, strict=True):
        assert mine[: len(theirs)] == theirs and set(mine) == set(theirs) and len(mine) == max(len(theirs), world_size)
    for epoch in range(epochs):
        seen = flat(alone[epoch * steps : (epoch + 1) * steps])
        assert len(set(seen)) == len(seen) == (steps * size if drops else total)
        assert order["shuffle"] or order["group_by_length"] or seen == list(range(len(seen)))


@settings(max_examples=60)
@given(SIZES, ORDERS, st.integers(0, 12), st.sampled_from([1, 2, 4]), st.sampled_from([1, 2, 4]), st.booleans())
def test_a_run_resumes_on_another_number_of_ranks(sizes, order, steps, before, after, drops):
    ds, options = numbered(*sizes), order | {"num_epochs": 3, "drop_remainder": drops}
    first = ranks(ds, 8 // before, before, **options)
    head = global_batches(first, steps)
    states = [loader.state_dict() for loader in first]
    assert all(state == states[0] for state in states)
    tail = global_batches(ranks(ds, 8 // after, after, states[0], **options))
    assert [list(dict.fromkeys(batch)) for batch in head + tail] == global_batches(ranks(ds, 8, 1, **options))


@settings(max_examples=40)
@given(SIZES, ORDERS, st.integers(0, 5), st.integers(1, 5), st.integers(1, 5))
def test_with_another_global_batch_each_remaining_row_comes_once(sizes, order, steps, before, after):
    ds = numbered(*sizes)
    first = ds.loader(before, **order)
    head = global_batches([first], steps)
    assert sorted(flat(head + global_batches(ranks(ds, after, 1, first.state_dict(), **order)))) == list(ds["n"])


def test_four_ranks_resume_on_three_after_a_filter(tmp_path):
    files = ([{"n": 1000 * file + n} for n in range(40 + 13 * file)] for file in range(9))
    ds = in_files(tmp_path / "in", *files).filter(lambda row: row["n"] % 3)
    first = ranks(ds, 5, 4, shuffle=True)
    head = flat(global_batches(first, 7))
    tail = flat(global_batches(ranks(ds, 5, 3, first[0].state_dict(), shuffle=True)))
    assert len(head) == 140 and sorted(head + tail) == list(ds["n"])


def test_each_seed_and_epoch_has_its_own_order():
    ds = numbered(*[25] * 8)

    def order(epoch=0, **options):
        loader = ds.loader(10, shuffle=True, **options)
        loader.set_epoch(np.int64(epoch))
        assert global_batches([loader]) == global_batches([loader])
        return flat(global_batches([loader]))

    assert order(seed=3, num_epochs=2) == order(seed=3) + order(1, seed=3)
    assert len({tuple(each) for each in (order(), order(1), order(seed=1), order(1, seed=1))}) == 4
    assert flat(global_batches([ds.seed(5).loader(10, shuffle=True)])) != order()


def test_a_row_is_about_as_likely_in_any_place():
    loader = numbered(7).loader(7, shuffle=True, num_epochs=700)
    counts = Counter(pair for batch in loader for pair in enumerate(batch["n"]))
    assert len(counts) == 49 and min(counts.values()) > 65 and max(counts.values()) < 135


@pytest.mark.parametrize("blocks", [3, 40, 150, 1000])
def test_a_source_that_is_sorted_by_label_is_mixed_like_a_uniform_shuffle(blocks):
    ds = numbered(*np.random.default_rng(0).integers(20_000 // blocks, 60_000 // blocks, blocks).tolist())

    def unevenness(batches):
        shares = [np.bincount(np.array(batch) * 10 // len(ds), minlength=10) / len(batch) for batch in batches]
        return np.abs(np.array(shares) - 0.1).sum(1).mean()

    uniform = np.random.default_rng(0).permutation(len(ds))[: len(ds) // 256 * 256].reshape(-1, 256)
    ours = global_batches([ds.loader(256, shuffle=True, drop_remainder=True)])
    assert unevenness(ours) < 1.15 * unevenness(uniform)


@pytest.mark.parametrize(("blocks", "world_size", "batch_size"), [(16, 4, 1), (64, 3, 8), (600, 8, 2), (600, 6, 16)])
def test_a_rank_keeps_to_its_own_blocks_in_every_epoch(blocks, world_size, batch_size):
    loader = numbered(*[32] * blocks).loader(batch_size, shuffle=True, rank=1, world_size=world_size, num_epochs=2)
    assert len({n // 32 for n in flat(global_batches([loader]))}) < 1.45 * blocks / world_size


def test_a_billion_rows_need_no_index():
    loader = Dataset.range(10**9).loader(8, shuffle=True, rank=1, world_size=2)
    state = loader.state_dict() | {"position": 10**9 - 32}
    tracemalloc.start()
    loader.load_state_dict(state)
    last = np.concatenate(list(iter(loader)))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(set(last)) == 16 and last.max() - last.min() > 10**8 and peak < 50e6
    assert len(json.dumps(state)) < 500


def test_states_in_a_loop_over_epochs_and_within_a_loop():
    ds = numbered(10, 10)
    whole, loader = global_batches([ds.loader(4, shuffle=True, num_epochs=3)]), ds.loader(4, shuffle=True)
    loader.set_epoch(1)
    global_batches([loader], 2)
    (resumed,), seen = ranks(ds, 4, 1, loader.state_dict(), shuffle=True), []
    assert next(iter(resumed))["n"] == whole[7]
    for epoch in range(resumed.epoch, 3):
        resumed.set_epoch(epoch)
        seen += global_batches([resumed])
    assert seen == whole[7:]
    assert global_batches(ranks(ds, 4, 1, resumed.state_dict(), shuffle=True)) == []

    loader, seen = ds.loader(4, shuffle=True), []
    start = loader.state_dict()
    for batch in loader:
        seen.append(batch["n"])
        if len(seen) == 2:
            loader.load_state_dict(start)
    assert seen == whole[:2] + whole[:5]


def test_a_state_fits_a_copy_of_the_data_and_no_other(tmp_path):
    def loader(folder, last=None, **options):
        if last is not None:
            (tmp_path / folder).mkdir()
            for file in range(3):
                write_parquet(tmp_path / folder / f"{file}.parquet", {"n": [file, 7, last if file == 2 else 8]})
        ds = oncemap.load_dataset("parquet", data_files=str(tmp_path / folder / "*"), split="train")
        return options.pop("change", lambda ds: ds)(ds).loader(2, **{"shuffle": True} | options)

    first = loader("a", 9)
    head, state = global_batches([first], 2), first.state_dict()
    shutil.copytree(tmp_path / "a", tmp_path / "copy")
    copy = loader("copy")
    copy.load_state_dict(state)
    assert head + global_batches([copy]) == global_batches([first])
    for other, message in [
        (loader("edited", 6), "other data: its rows had other"),
        (loader("a", change=lambda ds: ds.map(lambda row: {"n": -row["n"]})), "other data: its rows had other"),
        (loader("a", change=lambda ds: ds.skip(1)), "other data: its number of rows"),
        (loader("a", seed=4), "saved with seed=0, but this loader has seed=4"),
        (loader("a", shuffle=False), "shuffle=True"),
    ]:
        with pytest.raises(ValueError, match=message):
            other.load_state_dict(state)
    loader("edited").load_state_dict(state, strict=False)
    for broken, message in [
        ({}, "missing"),
        (state | {"version": 2}, "later release"),
        (state | {"epoch": -1}, "range"),
    ]:
        with pytest.raises(ValueError, match=message):
            first.load_state_dict(broken)


def test_a_state_fits_a_copied_folder_of_images(tmp_path):
    from PIL import Image

    (tmp_path / "a").mkdir()
    for shade in range(3):
        Image.new("L", (2, 2), shade).save(tmp_path / f"a/{shade}.png")
    shutil.copytree(tmp_path / "a", tmp_path / "b")
    first, copy = (oncemap.load_dataset("imagefolder", data_dir=tmp_path / at, split="train").loader(2) for at in "ab")
    next(iter(first))
    copy.load_state_dict(first.state_dict())
    assert [image.getpixel((0, 0)) for batch in copy for image in batch["image"]] == [2]


def test_endless_and_empty_loaders():
    endless = numbered(5).loader(2, num_epochs=None)
    assert global_batches([endless], 5) == [[0, 1], [2, 3], [4], [0, 1], [2, 3]]
    with pytest.raises(TypeError, match="endless"):
        len(endless)
    assert list(numbered(5).take(0).loader(2, shuffle=True)) == []
    with pytest.warns(match="no global batch of 8"):
        assert list(numbered(5).loader(8, drop_remainder=True)) == []
    with pytest.raises(ValueError, match="none ever comes"):
        next(iter(numbered(5).loader(8, num_epochs=None, drop_remainder=True)))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"batch_size": 0}, "batch_size"),
        ({"rank": 2, "world_size": 2}, "below world_size"),
        ({"world_size": 2}, "pass rank too"),
        ({"seed": -1}, "seed"),
        ({"num_epochs": 1.5}, "num_epochs"),
        ({"format": "jax"}, "no format"),
        ({"pad": True, "collate_fn": list}, "collate_fn"),
        ({"sampler": IndexSampler(4)}, "4 records"),
        ({"sampler": IndexSampler(5), "shuffle": True}, "not both"),
    ],
)
def test_wrong_arguments_are_refused_at_once(options, message):
    with pytest.raises(ValueError, match=message):
        numbered(5).loader(**options)


def test_samplers_beside_grains():
    grain = pytest.importorskip("grain")
    for drops in (False, True):
        ours = IndexSampler(12 + drops, ShardOptions(1, 3, drops), num_epochs=2, seed=5)
        theirs = grain.samplers.IndexSampler(12 + drops, grain.sharding.ShardOptions(1, 3, drops), num_epochs=2, seed=5)
        described = [
            [(each.index, each.record_key, each.rng.integers(999)) for each in records]
            for records in (ours, (theirs[at] for at in range(1, 24, 3)))
        ]
        assert described[0] == described[1] and len(ours) == len(theirs)

    hosts = [[each.record_key for each in IndexSampler(8, ShardOptions(n, 3), True, 2, 0)] for n in range(3)]
    assert Counter(flat(hosts)) == dict.fromkeys(range(8), 2)
    sampler = IndexSampler(20, shuffle=True, num_epochs=1, seed=1)
    loader = grain.DataLoader(data_source=range(20), sampler=sampler, shard_options=sampler.shard_options)
    assert list(loader) == [each.record_key for each in sampler]

    ds, theirs = numbered(9, 9), grain.samplers.IndexSampler(18, grain.sharding.ShardOptions(1, 2), True, None, 3)
    direct = ds.loader(2, shuffle=True, seed=3, rank=1, world_size=2, num_epochs=None)
    assert list(islice(ds.loader(2, sampler=theirs), 12)) == list(islice(direct, 12))
