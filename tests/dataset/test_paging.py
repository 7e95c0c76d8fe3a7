"""Datasets of very many blocks keep their manifests in pages. Here "very many" is made small."""

import warnings
from pathlib import Path

from click.testing import CliRunner
from hypothesis import given, settings

import oncemap
from chains import LIKE_DATASETS, OURS_ONLY, chains, rows
from loaders import flat, global_batches
from oncemap import paging
from oncemap.deploy.cli import main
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
