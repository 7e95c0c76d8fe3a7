"""The real `datasets` is the oracle for rows and features."""

import inspect

import numpy as np
import pyarrow as pa
import pytest

import oncemap
from support import exactly, in_files, make_tokenizer

DATA = {"n": list(range(7)), "text": [f"the film {n}" for n in range(7)], "tags": [["a"] * n for n in range(1, 8)]}


def set_in_place(row):
    row["m"] = row["n"] + 1
    return row


def pop_in_place(row):
    row["words"] = row.pop("text").split()
    return row


def set_and_return_other(row):
    row["side"] = 1
    return {"m": 2}


def append_in_place(row):
    row["tags"].append("z")
    return {}


def edit_batch_in_place(batch):
    batch["text"][0] = "first"
    return batch


def edit_and_return_none(row):
    row["n"] = 100


def strip_and_split(batch):
    batch["text"] = [text.strip() for text in batch["text"]]
    batch["tags"][0].append("first")
    return {"word": [word for text in batch["text"] for word in text.split()]}


def drop_in_place(batch):
    kept = [at for at, n in enumerate(batch["n"]) if n != 3]
    for name in list(batch):
        batch[name] = [batch[name][at] for at in kept]
    return batch


async def fetch(row):
    return {"m": row["n"] * 2}


MAPS = {
    "new column": (lambda row: {"m": row["n"] * 2}, {}),
    "overwrite": (lambda row: {"z": 1, "n": -row["n"]}, {}),
    "in place": (set_in_place, {}),
    "in place, removed": (set_in_place, {"remove_columns": ["n", "tags"]}),
    "pop": (pop_in_place, {}),
    "in place beside a new dict": (set_and_return_other, {}),
    "nested in place": (append_in_place, {}),
    "none": (edit_and_return_none, {"remove_columns": "text"}),
    "no function": (None, {"remove_columns": ["text"]}),
    "spread survives removal": (lambda row: {**row, "m": 1}, {"remove_columns": ["text"]}),
    "removed and returned": (lambda row: {"m": 0, "n": row["n"] + 1}, {"remove_columns": ["n"]}),
    "indices": (lambda row, at: {"at": at}, {"with_indices": True}),
    "rank": (lambda row, at, rank: {"at": [at], "rank": rank}, {"with_indices": True, "with_rank": True}),
    "input columns": (lambda text, n: {"m": text * n}, {"input_columns": ["text", "n"]}),
    "keywords": (lambda row, key, add: {"m": row[key] + add}, {"fn_kwargs": {"key": "n", "add": 5}}),
    "nested": (lambda row: {"d": {"a": row["n"], "b": (1.5, 2.5)}}, {}),
    "numpy": (lambda row: {"v": np.full(2, row["n"], np.float32), "grid": np.ones((2, 2), np.int16)}, {}),
    "narrow by name": (lambda row: {"input_ids": [row["n"]], "attention_mask": [1]}, {}),
    "mixed": (lambda row: {"m": "odd" if row["n"] % 2 else row["n"]}, {}),
    "differing keys": (lambda row: {"m": {"a": 1} if row["n"] % 2 else {"b": "x"}}, {}),
    "async": (fetch, {}),
    "batched": (lambda batch: {"size": [len(batch["n"])] * len(batch["n"])}, {"batched": True, "batch_size": 3}),
    "batched indices": (lambda batch, at: {"at": at}, {"batched": True, "batch_size": 3, "with_indices": True}),
    "batched in place": (edit_batch_in_place, {"batched": True, "batch_size": 3}),
    "batched array": (lambda n: {"m": np.array(n) / 2}, {"batched": True, "input_columns": "n"}),
    "drop last": (lambda batch: {"m": batch["n"]}, {"batched": True, "batch_size": 3, "drop_last_batch": True}),
    "whole": (lambda batch: {"sum": [sum(batch["n"])] * 7}, {"batched": True, "batch_size": None}),
    "more rows": (
        lambda batch: {"word": [word for text in batch["text"] for word in text.split()]},
        {"batched": True, "batch_size": 2, "remove_columns": ["n", "text", "tags"]},
    ),
    "more rows, after an edit": (
        strip_and_split,
        {"batched": True, "batch_size": 2, "remove_columns": ["n", "text", "tags"]},
    ),
    "fewer rows in one batch, in place": (drop_in_place, {"batched": True, "batch_size": 2}),
    "fewer rows": (lambda batch: {name: batch[name][:1] for name in batch}, {"batched": True, "batch_size": 3}),
    "table": (lambda batch: pa.table({"k": batch["n"][:1]}), {"batched": True, "batch_size": 4}),
    "not nullable": (lambda row: {"m": 1}, {"disable_nullable": True}),
}


@pytest.mark.parametrize("name", MAPS)
def test_map(name, hf):
    function, options = MAPS[name]
    ours = oncemap.Dataset.from_dict(DATA).map(function, **options)
    theirs = hf.Dataset.from_dict(DATA).map(function, **options)
    assert exactly(ours.to_list()) == exactly(list(theirs))
    assert hf.Features.from_dict(ours.features.to_dict()) == theirs.features
    assert repr(ours) == repr(theirs)


@pytest.mark.parametrize(
    ("function", "options"),
    [
        (lambda row: row["n"] % 3, {}),
        (lambda row: None, {}),
        (None, {}),
        (lambda row, at: at > 4, {"with_indices": True}),
        (lambda n, limit: n < limit, {"input_columns": "n", "fn_kwargs": {"limit": 2}}),
        (lambda batch: np.array(batch["n"]) > 2, {"batched": True, "batch_size": 2}),
        (lambda batch: (n > 2 for n in batch["n"]), {"batched": True, "batch_size": 2}),
    ],
)
def test_filter(function, options, hf):
    ours = oncemap.Dataset.from_dict(DATA).filter(function, **options)
    theirs = hf.Dataset.from_dict(DATA).filter(function, **options)
    assert (ours.to_list(), ours.column_names) == (list(theirs), theirs.column_names)


@pytest.mark.parametrize("method", ["map", "filter"])
def test_parameters_and_defaults(method, hf):
    def positional(dataset):
        parameters = inspect.signature(getattr(dataset.Dataset, method)).parameters.values()
        return [(each.name, each.default) for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD]

    assert positional(oncemap) == positional(hf)


@pytest.mark.parametrize(
    "key",
    [0, -1, np.int64(3), slice(2, 5), slice(-3, 99), slice(None, None, -2), slice(5, 2), range(1, 6, 2), [6, 0, 0, -2]],
)
def test_indexing(key, hf, tmp_path):
    rows = oncemap.Dataset.from_dict(DATA).to_list()
    ours, theirs = in_files(tmp_path / "data", rows[:2], rows[2:3], rows[3:]), hf.Dataset.from_dict(DATA)
    assert ours[key] == theirs[key]
    assert ours["text"][key] == theirs[key]["text"]


def test_columns(hf):
    data = {"n": list(range(9)), "d": [{"x": n} for n in range(9)]}
    ours, theirs = oncemap.Dataset.from_dict(data), hf.Dataset.from_dict(data)
    assert ours["n"] == list(range(9)) and repr(ours["n"]) == repr(theirs["n"])
    assert list(ours["d"]["x"]) == list(theirs["d"]["x"])
    assert np.asarray(ours["n"]).sum() == 36


def test_features_cast_and_order_the_result(hf):
    def run(library):
        features = library.Features(
            {
                "label": library.ClassLabel(names=["even", "odd"]),
                "n": library.Value("float32"),
                "extra": library.Value("string"),
            }
        )
        label = lambda row: {"label": ["even", "odd"][row["n"] % 2]}  # noqa: E731
        return library.Dataset.from_dict({"n": [1, 2]}).map(label, features=features), features

    (ours, _), (theirs, their_features) = run(oncemap), run(hf)
    assert exactly(ours.to_list()) == exactly(list(theirs))
    assert repr(ours.features) == repr(theirs.features)
    assert oncemap.Dataset.from_dict({"label": ["odd"]}, features=their_features).features == ours.features


def test_old_types_survive_where_values_do(hf):
    def run(library):
        features = library.Features({"y": library.ClassLabel(names=["a", "b"]), "x": library.Value("int16")})
        ds = library.Dataset.from_dict({"y": [0, 1], "x": [1, 2]}, features=features)
        rewrite = lambda batch: {"y": batch["y"][::-1], "x": [3, 4]}  # noqa: E731
        return [repr(ds.map(rewrite, batched=True, try_original_type=keeps).features) for keeps in (True, False)]

    assert run(oncemap) == run(hf)


def test_features_pass_through_parquet_both_ways(hf, tmp_path):
    features = hf.Features(
        {"y": hf.ClassLabel(names=["a", "b"]), "ys": hf.List(hf.ClassLabel(names=["c"])), "j": hf.Json()}
    )
    theirs = hf.Dataset.from_dict({"y": [1, 0], "ys": [[0], []], "j": [{"a": 1}, [2]]}, features=features)
    theirs.to_parquet(tmp_path / "in.parquet")
    ours = oncemap.load_dataset("parquet", data_files=tmp_path / "in.parquet", split="train")
    assert ours.features["y"].int2str(1) == "b" and ours.to_list() == list(theirs)
    back = hf.Dataset.from_parquet(ours.write_parquet(tmp_path / "out"), cache_dir=str(tmp_path / "hf"))
    assert back.features == features and list(back) == list(theirs)


@pytest.mark.parametrize("batched", [False, True])
def test_the_main_job(batched, hf, executor, calls):
    tok = make_tokenizer()

    def tokenize(batch):
        calls.note()
        return tok(batch["text"], padding="max_length", truncation=True, max_length=12)

    options = {"batched": batched, "batch_size": 3, "remove_columns": ["text"]}
    ours = oncemap.Dataset.from_dict(DATA).map(tokenize, num_proc=4, **options)
    # This call changes the tokenizer's padding and truncation.
    assert ours.to_list() == list(hf.Dataset.from_dict(DATA).map(tokenize, **options))
    calls.take()
    assert oncemap.Dataset.from_dict(DATA).map(tokenize, **options).to_list() == ours.to_list()
    assert calls.take() == 0


def test_small_habits_of_scripts(hf, tmp_path):
    def results(library):
        ds = library.Dataset.from_dict({"text": ["x", "y"], "n": [0, 1]}).with_format("numpy", columns=["n"])
        labels = library.ClassLabel(names_file=str(tmp_path / "labels"))
        return (
            len(ds.filter(lambda row: row.get("text") == "x", num_proc=0)),
            ds.map(lambda row: {"twice": 2 * str(row["text"])}, num_proc=0).with_format(None).to_list(),
            labels.dtype,
            labels.int2str(np.array([1, 0])),
        )

    (tmp_path / "labels").write_text("a\n\n b\n")
    assert results(oncemap) == results(hf)


def test_a_lists_feature_can_be_tested_for_and_replaced(hf, tmp_path):
    def labelled(library):
        ds = library.Dataset.from_dict({"tags": [[1, 0]]})
        features = ds.features.copy()
        assert isinstance(features["tags"], library.Sequence)
        features["tags"].feature = library.ClassLabel(names=["a", "b"])
        ds.to_json(tmp_path / "out.json", orient="records", lines=True)
        return ds.cast(features).features.to_dict(), (tmp_path / "out.json").read_text()

    assert labelled(oncemap) == labelled(hf)


def test_a_feature_of_datasets_drops_no_field(hf):
    features = hf.Features({"v": hf.TranslationVariableLanguages(["de", "en"])})
    with pytest.raises(ValueError, match=r"the fields \['de', 'en'\]"):
        oncemap.Dataset.from_dict({"v": [{"de": "ja", "en": "yes"}]}, features=features)
