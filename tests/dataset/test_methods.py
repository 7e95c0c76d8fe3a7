"""The other methods of `datasets`, with the real one as the oracle."""

import datetime
import inspect
import io
import json
import re
import sqlite3
import time

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import oncemap
from support import ROOT, exactly

DATA = {
    "n": [3, 1, 2, 1, 3, 2, 1, 3, 10, 10],
    "x": [n / 4 for n in range(10)],
    "word": list("bacabbaccb"),
    "ids": [[n, n] for n in range(10)],
    "ragged": [[n] * (n % 3) for n in range(10)],
    "d": [{"a": n, "b": {"c": "z"}} for n in range(10)],
}


def labelled(ds):
    return ds.class_encode_column("word")


def add_one(batch):
    return {"m": batch["n"] + 1}


CALLS = {
    "unique": lambda lib, ds: ds.unique("n"),
    "add_column": lambda lib, ds: ds.shuffle(seed=1).add_column("new", np.arange(10), feature=lib.Value("int8")),
    "add_item": lambda lib, ds: ds.select_columns(["n", "x"]).add_item({"n": 1, "x": 2}),
    "remove_columns": lambda lib, ds: ds.remove_columns(["n", "d"]),
    "flatten": lambda lib, ds: ds.flatten(max_depth=2),
    "cast": lambda lib, ds: ds.select_columns(["n", "x"]).cast(
        lib.Features(x=lib.Value("float32"), n=lib.Value("string"))
    ),
    "class_encode_column": lambda lib, ds: labelled(ds.class_encode_column("n")),
    "align_labels": lambda lib, ds: labelled(ds).align_labels_with_mapping({"C": 0, "a": 1, "b": 2}, "word"),
    "split": lambda lib, ds: ds.train_test_split(seed=3),
    "split by sizes": lambda lib, ds: ds.train_test_split(test_size=2, train_size=0.55, shuffle=False),
    "stratified": lambda lib, ds: labelled(ds).train_test_split(0.35, stratify_by_column="word", seed=7),
    "batch": lambda lib, ds: ds.batch(4),
    "batch dropping": lambda lib, ds: ds.filter(lambda row: row["n"] > 1).batch(3, drop_last_batch=True),
    "batch by column": lambda lib, ds: ds.batch(by_column="word"),
    "iter": lambda lib, ds: list(lib.concatenate_datasets([ds, ds]).iter(6, drop_last_batch=True)),
    "side by side": lambda lib, ds: lib.concatenate_datasets(
        [ds.select_columns("n"), ds.shuffle(0).select_columns("d")], axis=1
    ),
    "other formats": lambda lib, ds: lib.concatenate_datasets([ds.with_format("numpy", ["n"]), ds]),
    "other columns": lambda lib, ds: lib.concatenate_datasets([ds.select_columns("n"), ds.select_columns(["x", "n"])]),
    "dict of splits": lambda lib, ds: (
        lib.DatasetDict(a=ds, b=ds.take(2)).shuffle(seed=2).rename_column("n", "m").sort("m")
    ),
    "with_split": lambda lib, ds: lib.DatasetDict(a=ds).map(lambda row, split: {"split": split}, with_split=True),
    "array feature": lambda lib, ds: lib.Dataset.from_dict(
        {"a": [np.eye(2)]}, features=lib.Features(a=lib.Array2D((2, 2), "float32"))
    ).with_format("numpy")[0],
    "sequence": lambda lib, ds: ds.cast_column("ids", lib.Sequence(lib.Value("int16"))),
    "numpy row": lambda lib, ds: ds.with_format("numpy", ["n", "x", "ids", "ragged", "word"])[2],
    "numpy batch": lambda lib, ds: ds.with_format("numpy", ["n", "x", "ids", "ragged", "word"])[[4, 2]],
    "numpy column": lambda lib, ds: ds.with_format("np", dtype=np.float64)["x"][:3],
    "numpy with the rest": lambda lib, ds: ds.with_format("numpy", "n", output_all_columns=True)[:2],
    "numpy map": lambda lib, ds: ds.with_format("numpy", "n").map(add_one, batched=True)[:2],
    "torch": lambda lib, ds: (
        pytest.importorskip("torch") and [ds.with_format("torch").remove_columns("d")[key] for key in (1, [1, 2])]
    ),
    "pandas": lambda lib, ds: ds.with_format("pandas")[1:3].to_dict("list"),
    "pandas map": lambda lib, ds: (
        ds.with_format("pandas")
        .map(lambda df: df[df.n > 2][["n"]].reset_index(drop=True), batched=True)
        .with_format(None)
    ),
    "arrow": lambda lib, ds: [ds.with_format("arrow")[0].to_pylist(), ds.with_format("arrow")["n"].to_pylist()],
    "polars": lambda lib, ds: ds.with_format("polars")[:2].to_dicts(),
    "transform": lambda lib, ds: [ds.with_transform(lambda b: {"m": [-n for n in b["n"]]})[key] for key in (1, [2, 0])],
    "transform in a map": lambda lib, ds: (
        ds.with_transform(lambda b: {"m": b["n"]}).map(lambda row: {"k": row["m"]}).with_format(None)
    ),
    "format": lambda lib, ds: ds.with_format("numpy", ["n"]).rename_column("n", "m").format,
    "from_pandas": lambda lib, ds: lib.Dataset.from_pandas(
        pd.DataFrame({"a": [1, 2, 3], "b": [0.5, None, 1]}).iloc[[2, 0, 1]]
    ),
    "from_generator": lambda lib, ds: lib.Dataset.from_generator(
        lambda k: ({"n": n} for n in range(k)), gen_kwargs={"k": 3}
    ),
    "to_pandas": lambda lib, ds: ds.to_pandas().to_dict("list"),
    "to_dict": lambda lib, ds: ds.shuffle(seed=0).to_dict(),
    "to_polars": lambda lib, ds: ds.to_polars().to_dicts(),
    "to_iterable_dataset": lambda lib, ds: list(ds.to_iterable_dataset().map(lambda row: {"m": 1}).skip(2).take(3)),
}


def described(result):
    if isinstance(result, dict) and type(result).__name__ == "DatasetDict":
        return {name: described(split) for name, split in result.items()}
    return (list(result), result.features) if hasattr(result, "features") else result


@pytest.mark.parametrize("name", CALLS)
def test_like_datasets(name, hf):
    ours, theirs = (described(CALLS[name](lib, lib.Dataset.from_dict(DATA))) for lib in (oncemap, hf))
    assert exactly(ours) == exactly(theirs)


def test_every_public_method_works_or_is_in_the_migration_table(hf):
    absent = re.search(r"(?s)### Absent from Dataset\n(.*?)\n#", (ROOT / "docs" / "migrating.md").read_text())[1]
    reasons = {name: row for row in absent.splitlines() for name in re.findall(r"`(\w+)`", row.partition(" | ")[0])}
    for name in (name for name in dir(hf.Dataset) if not name.startswith("_")):
        assert hasattr(oncemap.Dataset, name) != (name in reasons), name
        if inspect.isfunction(getattr(oncemap.Dataset, name, None)):
            required = [
                p for p in inspect.signature(getattr(hf.Dataset, name)).parameters.values() if p.default is p.empty
            ]
            names = [parameter.name for parameter in required if parameter.kind is parameter.POSITIONAL_OR_KEYWORD]
            assert list(inspect.signature(getattr(oncemap.Dataset, name)).parameters)[: len(names)] == names


def test_formats_set_in_place():
    splits = oncemap.DatasetDict(a=oncemap.Dataset.from_dict({"n": [1]}))
    with splits.formatted_as("numpy"):
        assert exactly(splits["a"][0]) == exactly({"n": np.int64(1)})
    splits.set_transform(lambda batch: {"m": batch["n"]})
    assert list(splits["a"]) == splits["a"].__getitems__([0]) == [{"m": 1}]
    splits.reset_format()
    assert exactly(splits["a"][0]) == "{'n': 1}" and splits.shape == {"a": (1, 1)}


def test_single_files(tmp_path):
    rows = [{"n": 2**60 + 1, "text": 'é, "quoted"\n', "tags": [1]}, {"n": None, "text": "007", "tags": []}]
    ds = oncemap.Dataset.from_list(rows)
    assert ds.to_parquet(tmp_path / "a.parquet") == (tmp_path / "a.parquet").stat().st_size
    assert (
        pq.read_table(tmp_path / "a.parquet").to_pylist()
        == oncemap.Dataset.from_parquet(tmp_path / "a.parquet").to_list()
        == rows
    )
    ds.to_json(tmp_path / "a.jsonl", force_ascii=True)
    assert (
        oncemap.Dataset.from_json(tmp_path / "a.jsonl").to_list() == rows
        and (tmp_path / "a.jsonl").read_bytes().isascii()
    )
    ds.to_json(buffer := io.BytesIO(), batch_size=1, lines=False)
    assert json.loads(buffer.getvalue()) == rows
    ds.to_csv(tmp_path / "a.csv", sep=";")
    read = pd.read_csv(tmp_path / "a.csv", sep=";", dtype=str, keep_default_na=False).to_dict("list")
    assert read == {"n": [str(2**60 + 1), ""], "text": [row["text"] for row in rows], "tags": ["[1]", "[]"]}
    assert ds.to_pandas()["n"].tolist() == [2**60 + 1, None]
    database = sqlite3.connect(":memory:")
    assert ds.remove_columns("tags").to_sql("t", database, batch_size=1) == 2
    assert database.execute("select n from t").fetchall() == [(2**60 + 1,), (None,)]
    database.close()


def test_a_single_file_in_s3(s3, bucket):
    oncemap.Dataset.from_dict({"n": [1]}).to_json(f"{bucket}/a.jsonl")
    assert s3.cat_file(f"{bucket}/a.jsonl") == b'{"n":1}\n'


@pytest.mark.parametrize("is_lazy", [False, True])
def test_a_format_of_some_columns_shows_those_made_from_them(is_lazy):
    ds = oncemap.Dataset.from_dict({"a": [1], "s": [{"x": 2}], "hidden": [3]}).with_format("numpy", ["a", "s"])
    ds = ds.lazy() if is_lazy else ds
    assert next(iter(ds.map(lambda row: {"b": row["a"] + 4}).flatten())) == {"a": 1, "s.x": 2, "b": 5}


def test_options_have_their_effect_or_are_refused(tmp_path):
    ds = oncemap.Dataset.from_generator(lambda: [{"n": 1}], keep_in_memory=True)
    assert ds.to_list() == [{"n": 1}] and not (tmp_path / "cache").exists()
    with pytest.raises(ValueError, match="by_column"):
        ds.batch(by_column="n", batch_fn=len)


def test_the_columns_that_a_lazy_format_shows_do_not_depend_on_the_pace():
    def late(row):
        time.sleep(0.03)
        return {"b": 1} if row["a"] == 39 else {}

    ds = oncemap.Dataset.from_dict({"a": range(40), "hidden": range(40)}).with_format(None, ["a"]).lazy()
    assert ds.map(late).materialize()[39] == {"a": 39, "b": 1}


@pytest.mark.parametrize(
    "values",
    [
        pa.array([-0.0, 0.0, 1.0, float("nan"), None]),
        pa.array([1, 2, 1000], pa.duration("ns")),
        pa.array([datetime.datetime(2021, 10, 31, hour, 30) for hour in (0, 1)], pa.timestamp("s", "Europe/Berlin")),
        pa.array(["None", None, "a"]),
    ],
)
@pytest.mark.parametrize("include_nulls", [False, True])
def test_class_labels_name_their_values(values, include_nulls):
    ds = oncemap.Dataset.from_arrow(pa.table({"v": values})).class_encode_column("v", include_nulls)
    names = [None if number is None else ds.features["v"].names[number] for number in ds["v"]]
    assert names == [str(value) if include_nulls or value is not None else None for value in values.to_pylist()]


def test_labels_cannot_be_aligned_with_numbers_that_have_gaps():
    ds = oncemap.Dataset.from_dict({"v": ["a", "b"]}).class_encode_column("v")
    with pytest.raises(ValueError, match="must be 0 to 1"):
        ds.align_labels_with_mapping({"a": 2, "b": 1}, "v")


@pytest.mark.parametrize("wrap", [lambda n: n, lambda n: [n], lambda n: {"n": n}], ids=["plain", "list", "dict"])
def test_a_gap_rounds_no_integer(wrap):
    numbers = [123456789, 7, None, 2**40 + 1]
    ds = oncemap.Dataset.from_dict({"v": list(map(wrap, numbers))}).with_format("numpy")
    assert exactly(list(ds)) == exactly([ds[at] for at in range(4)])
    assert "int64" in str(np.asarray(ds[0]["v"]["n"] if wrap(0) == {"n": 0} else ds[0]["v"]).dtype)
    batch = [each["n"] for each in ds[:]["v"]] if wrap(0) == {"n": 0} else ds[:]["v"]
    assert np.ravel(batch)[[0, 3]].tolist() == [123456789, 2**40 + 1]
