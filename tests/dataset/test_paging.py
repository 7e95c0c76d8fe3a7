"""Datasets of very many blocks keep their manifests in pages. Here "very many" is made small."""

import warnings
from pathlib import Path

from click.testing import CliRunner
from hypothesis import given, settings
from hypothesis import strategies as st

import oncemap
from chains import LIKE_DATASETS, OURS_ONLY, chains, rows
from loaders import flat, global_batches
from oncemap import paging
from oncemap.deploy.cli import main
from oncemap.writers import shards
from support import exactly, in_files, small_pages

OPERATIONS = LIKE_DATASETS | OURS_ONLY


def both_ways(make, folder):
    """What `make` gives without pages, with them cold, and with them warm."""
    oncemap.configure(cache=folder / "plain")
    plain = make()
    oncemap.configure(cache=folder / "paged")
    with small_pages():
        return plain, make(), make()


@settings(max_examples=25)
@given(chains(OPERATIONS, 3))
def test_pages_change_no_row(tmp_path_factory, chain):
    folder = tmp_path_factory.mktemp("paging")
    in_files(folder / "in", *(rows(3, 3 * at) for at in range(5)))

    def make():
        ds = oncemap.load_dataset("json", data_files=str(folder / "in/*"), split="train")
        for name, k in chain:
            ds = OPERATIONS[name](oncemap, ds, k) if len(ds) else ds
        return exactly((ds.features, ds.to_list(), ds[::-2], [ds[at] for at in range(len(ds))]))

    assert len(set(both_ways(make, folder))) == 1


def test_types_warnings_and_skipped_rows_from_late_pages(tmp_path, executor):
    for at, text in enumerate(["n,m\n1,1\n", "n,m\n2,2\n", "n,m\n", "n,m\n3,3\n4,4,4\n", "n,late\n5.5,x\n", "n\n6\n"]):
        (tmp_path / f"{at}.csv").write_text(text)

    def late(row):
        return {"out": [1, 2**60, 1 / (row["n"] - 3), None, 0.5, "s"][int(row["n"]) - 1]}

    def make():
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", UserWarning)
            ds = oncemap.load_dataset("csv", data_files=str(tmp_path / "*.csv"), split="train", on_error="skip")
            ds = ds.map(late, on_error="skip").rename_columns({"n": "m", "m": "n"}).map(lambda row: {"k": row["m"]})
        said = [str(each.message) for each in caught if each.category is UserWarning]
        return exactly((ds.features, ds.to_list(), [each.place for each in ds.errors], said))

    plain, cold, warm = both_ways(make, tmp_path)
    assert plain == cold == warm and "5.5" in plain and "3.csv, line 3" in plain


def test_pages_are_found_pruned_and_repaired_with_their_step(tmp_path, calls):
    def job(files=6):
        ds = in_files(tmp_path / "in", *([{"n": n}] for n in range(files)))
        return ds.map(lambda row: calls.note() or {"m": row["n"] + 100})

    job()
    with small_pages():
        ds = job(7)
        assert calls.take() == 7 and isinstance(ds._content.blocks, paging.PagedBlocks)
        assert sorted(flat(global_batches([ds.loader(2, shuffle=True)], column="m"))) == list(range(100, 107))
        assert CliRunner().invoke(main, ["cache", "prune", "--max-size", "0"]).exit_code == 0
        assert all(Path(each["filename"]).exists() for each in ds.cache_files)
        ds = job(7)
        assert calls.take() == 0
        for path in (tmp_path / "cache/v1/objects").glob("*/*"):
            path.unlink()
        assert ds[6] == {"n": 6, "m": 106} and job(7)["m"] == list(range(100, 107))


CUTS = {
    "skip": lambda ds, k: ds.skip(min(k, len(ds) - 1)),
    "take": lambda ds, k: ds.take(max(len(ds) - k, 1)),
    "join": lambda ds, k: oncemap.concatenate_datasets([ds.take(1), ds, ds.take(0), ds.skip(min(k, len(ds) - 1))]),
    "add": lambda ds, k: ds.add_item({f"late{k}": k / 2}),
    "rename": lambda ds, k: ds.rename_column(ds.column_names[0], f"{ds.column_names[0]}_"),
}


@settings(max_examples=25)
@given(st.lists(st.tuples(st.sampled_from(list(CUTS)), st.integers(0, 4)), max_size=4))
def test_cuts_and_joins_of_pages_have_the_keys_of_plain_blocks(tmp_path_factory, chain):
    def cut(ds):
        for name, k in [("skip", 1), *chain]:
            ds = CUTS[name](ds, k)
        return oncemap.fingerprint(ds), ds.to_list()

    with small_pages():
        ds = in_files(tmp_path_factory.mktemp("cuts"), *([{"n": at}, {"n": -at}] for at in range(6)))
        assert isinstance(ds.skip(1)._content.blocks, paging.PagedBlocks)
        paged = cut(ds)
    assert paged == cut(ds)


def test_pages_are_cut_in_a_long_loop_and_written(tmp_path, executor, monkeypatch):
    monkeypatch.setattr(shards, "DEFAULT_BYTES", 2000)
    with small_pages():
        ds = in_files(tmp_path / "in", *([{"n": 200 * at + n} for n in range(200)] for at in range(8)))
        for _ in range(500):
            ds = ds.skip(1)
        assert len(ds.write_parquet(tmp_path / "out")) == 3
    assert oncemap.load_dataset(str(tmp_path / "out"), split="train")["n"] == list(range(500, 1600))
