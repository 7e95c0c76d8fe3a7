"""Values come back as they were returned, wherever blocks and pieces begin."""

import datetime as dt
import time
import uuid
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import oncemap
from oncemap import ClassLabel, Dataset, Features, Json, List, Value
from support import exactly, in_files

scalars = st.none() | st.booleans() | st.integers(-(2**70), 2**70) | st.floats(allow_nan=False) | st.text(max_size=3)
values = st.recursive(
    scalars, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from("ab"), inner), max_leaves=6
)


def strictly(value):
    """Like ==, but True is not 1. Integers among floats become equal floats."""
    if isinstance(value, dict):
        return {key: strictly(item) for key, item in value.items()}
    return [strictly(item) for item in value] if isinstance(value, list) else (isinstance(value, bool), value)


@settings(max_examples=150)
@given(st.lists(values, min_size=1, max_size=8), st.data())
def test_any_values_in_any_blocks(tmp_path_factory, returned, data):
    cut = data.draw(st.integers(0, len(returned)))
    rows = [{"at": at} for at in range(len(returned))]
    folder = tmp_path_factory.mktemp("values")
    oncemap.configure(cache=folder / "cache")
    in_two = in_files(folder / "data", rows[:cut], rows[cut:]).map(lambda row: {"v": returned[row["at"]]})
    at_once = Dataset.from_dict({"v": returned})
    loaded = in_files(folder / "json", [{"v": v} for v in returned[:cut]], [{"v": v} for v in returned[cut:]])
    assert strictly(in_two["v"][:]) == strictly(returned)
    assert strictly(loaded["v"][:]) == strictly(at_once["v"][:]) == strictly(returned)
    assert in_two.features["v"] == at_once.features["v"] == loaded.features["v"]


def per_block(tmp_path, *returned):
    ds = in_files(tmp_path / "data", *([{"at": at}] for at in range(len(returned))))
    return ds.map(lambda row: {"v": returned[row["at"]]})


@pytest.mark.parametrize(
    ("returned", "feature", "expected"),
    [
        (([], [], [{"a": 1}]), List({"a": Value("int64")}), None),
        ((None, None, "late"), Value("string"), None),
        ((1, 2.5), Value("float64"), [1.0, 2.5]),
        ((1, 2.5, "x"), Json(), None),
        ((2**53 + 1, 0.5), Json(), None),
        ((True, 1), Json(), None),
        ((2**64, 1), Json(), None),
        (("\ud800", "fine"), Json(), None),
        ((float("nan"), "x", float("inf")), Json(), None),
        (({"a": 1}, {"b": 2}, {}), Json(), None),
        (({"a": b"x", "b": 1}, {"a": b"y", "b": "z"}), {"a": Value("binary"), "b": Json()}, None),
        ((np.float32(0.5), np.float16(2)), Value("float32"), [0.5, 2.0]),
        ((np.uint8(200), np.int8(-1)), Value("int16"), [200, -1]),
        (({"b", "a"}, ("c",)), List(Value("string")), [["a", "b"], ["c"]]),
        ((Decimal("1.5"), Decimal("100.5")), Value("decimal128(4, 1)"), None),
        ((dt.date(2020, 1, 2), None), Value("date32"), None),
        (([1] * 99 + [True], [1]), List(Json()), None),
        (([1] * 99 + [2**40], [-(2**31)] * 99), List(Value("int64")), None),
    ],
)
def test_types_unify_without_loss(tmp_path, returned, feature, expected):
    for ds in (per_block(tmp_path, *returned), Dataset.from_dict({"v": returned})):
        assert ds.features["v"] == feature
        assert exactly(ds["v"][:]) == exactly(expected or list(returned))


def test_times_in_other_zones_are_the_same_instants(tmp_path):
    times = [dt.datetime(2020, 1, 1, tzinfo=dt.timezone(dt.timedelta(hours=hours))) for hours in (1, -5)]
    assert per_block(tmp_path, *times)["v"] == Dataset.from_dict({"v": times})["v"] == times


@pytest.mark.parametrize(
    "returned",
    [
        ("text", b"bytes"),
        (dt.date(2020, 1, 1), dt.datetime(2020, 1, 1, 12)),
        (dt.datetime(2020, 1, 1), dt.datetime(2020, 1, 1, tzinfo=dt.UTC)),
        ({1: "a"},),
        (1j,),
    ],
)
def test_what_json_cannot_hold_is_kept_too(tmp_path, returned):
    for ds in (per_block(tmp_path, *returned), Dataset.from_dict({"v": returned})):
        assert exactly(ds["v"][:]) == exactly(list(returned))


@pytest.mark.parametrize(
    ("change", "feature", "expected"),
    [(float, Value("float64"), [0.0, 1.0]), (str, Value("string"), ["0", "1"]), ((5).__add__, Value("int64"), [5, 6])],
)
def test_labels_do_not_bend_new_values(change, feature, expected):
    ds = Dataset.from_dict({"y": [0, 1]}, features=Features(y=ClassLabel(2)))
    result = ds.map(
        lambda row: {"y": (row["y"] + 5) if feature == Value("int64") else change(row["y"])}, version=str(feature)
    )
    assert (result.features["y"], exactly(result["y"][:])) == (feature, exactly(expected))


def test_narrow_types_widen_when_a_value_needs_it():
    ds = Dataset.from_arrow(pa.table({"i": pa.array([1, 2], pa.int8()), "f": pa.array([1, 2], pa.float32())}))
    result = ds.map(lambda row: {"i": row["i"] * 100, "f": row["f"] / 10, "input_ids": [2**31 * row["i"]]})
    assert result[1] == {"i": 200, "f": 0.2, "input_ids": [2**32]}


def test_rows_that_return_nothing_for_a_column_keep_it(tmp_path):
    def sometimes(row):
        if row["n"] == 0:
            return None
        return {"text": 7, "new": True} if row["n"] % 2 else {}

    rows = [{"n": n, "text": "old"} for n in (0, 2, 1, 4, 3)]
    expected = [row | ({"text": 7, "new": True} if row["n"] % 2 else {"new": None}) for row in rows]
    assert in_files(tmp_path / "data", rows[:1], rows[1:4], rows[4:]).map(sometimes).to_list() == expected


def test_a_function_may_reuse_its_output():
    shared = {"seen": []}

    def collect(row):
        shared["seen"].append(row["n"])
        return shared

    assert Dataset.from_dict({"n": [1, 2, 3]}).map(collect, stateful=True)["seen"] == [[1], [1, 2], [1, 2, 3]]


@pytest.mark.parametrize(
    ("column", "feature"),
    [
        ([1.5], Value("int64")),
        ([300], Value("int8")),
        (["x"], ClassLabel(2)),
        ([2], ClassLabel(2)),
        ([{"a": 1, "b": 2}], {"a": Value("int8")}),
    ],
)
def test_casts_that_would_lose_something_are_refused(column, feature):
    with pytest.raises(ValueError, match="Cannot cast the column 'v'") as caught:
        Dataset.from_dict({"v": [None] * 5 + column}, features={"v": feature})
    assert "row 5" in caught.value.__notes__[0]


def test_how_a_block_was_cut_does_not_reach_later_keys(executor, calls):
    def make(row, delay):
        time.sleep(delay)
        n = row["n"]
        return {"v": None if n % 5 == 0 else {"words": ["x"] * (n % 3), "odd": n % 2 == 1, "x": n if n < 30 else 0.5}}

    def later(row):
        calls.note()
        return {"shown": repr(row["v"])}

    ds = Dataset.from_dict({"n": range(60)})
    whole, cut = ds.map(make, fn_kwargs={"delay": 0}), ds.map(make, fn_kwargs={"delay": 0.05})
    assert len(cut.cache_files) > 1
    assert whole.map(later).to_list() == cut.map(later).to_list()
    assert calls.take() == 60


@pytest.mark.parametrize(("whole", "feature"), [(1, Value("float64")), (2**60 + 1, Json())])
def test_concatenating_integers_and_floats(whole, feature):
    joined = oncemap.concatenate_datasets([Dataset.from_dict({"v": [value]}) for value in (whole, 0.5)])
    assert (joined["v"], joined.features["v"]) == ([whole, 0.5], feature)


def test_unsigned_integers_past_63_bits():
    assert Dataset.from_dict({"v": [2**63 + 1, None]}, features={"v": Value("uint64")})["v"] == [2**63 + 1, None]


def test_uuids_go_through_every_kind_of_step(tmp_path):
    ids = [uuid.UUID(int=n) for n in (2**127, 5, 5)]
    ds = Dataset.from_arrow(pa.table({"id": pa.array([each.bytes for each in ids], pa.uuid())}))
    doubled = ds.map(lambda batch: {"id": batch["id"] * 2}, batched=True)
    assert doubled["id"] == ids * 2
    assert doubled.drop_duplicates("id").sort("id")["id"] == [ids[1], ids[0]]
    assert ds.cast_column("id", oncemap.Value("string"))["id"] == list(map(str, ids))
    assert ds.class_encode_column("id")["id"] == [1, 0, 0]
    ds.to_csv(tmp_path / "out.csv")
    assert Dataset.from_csv(tmp_path / "out.csv")["id"] == list(map(str, ids))


def test_nanoseconds_are_kept(tmp_path):
    table = pa.table({"at": pa.array([1500], pa.timestamp("ns")), "took": pa.array([1500], pa.duration("ns"))})
    ds = Dataset.from_arrow(table).map(lambda row: {"copy": row["took"]})
    assert ds.data["copy"] == table["took"]
    ds.select_columns(["at", "took"]).to_json(tmp_path / "out.json")
    assert (tmp_path / "out.json").read_text() == '{"at":"1970-01-01T00:00:00.000001500","took":"P0DT0H0M0.0000015S"}\n'


def test_categories_of_polars(tmp_path):
    pl = pytest.importorskip("polars")
    pl.DataFrame({"v": ["b", None, "a"]}, {"v": pl.Categorical}).write_ipc(tmp_path / "data.arrow")
    assert oncemap.load_dataset("arrow", data_files=tmp_path / "data.arrow", split="train")["v"] == ["b", None, "a"]
