import dataclasses
import datetime as dt
from collections import Counter

import numpy as np
import pyarrow.parquet as pq
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import oncemap
from oncemap import Dataset, transforms
from support import exactly, in_files, write_jsonl
from tf_data_cases import CASES, plain


@pytest.mark.parametrize("name", CASES)
def test_like_tf_data(name, executor):
    build, expected = CASES[name]
    assert list(map(plain, build(Dataset, np.full))) == expected


leaves = (
    st.none()
    | st.booleans()
    | st.integers()
    | st.text(max_size=2)
    | st.binary(max_size=2)
    | st.sampled_from([dt.date(2020, 1, 1), np.float32(1.5), np.int8(3), 1j, frozenset({1})])
    | arrays.arrays(st.sampled_from(["u1", "f4", "?", "U2"]), arrays.array_shapes(min_dims=0, min_side=0, max_side=2))
)
elements = st.recursive(
    leaves,
    lambda inner: (
        st.lists(inner, max_size=2) | st.tuples(inner, inner) | st.dictionaries(st.sampled_from(["a", 1]), inner)
    ),
    max_leaves=4,
)


@settings(max_examples=150)
@given(st.lists(elements, min_size=1, max_size=4), st.integers(0, 4))
@example([[False, 0], None], 0)
def test_elements_of_any_type_come_back_as_they_were(tmp_path_factory, values, cut):
    positions = [{"at": at} for at in range(len(values))]
    ds = in_files(tmp_path_factory.mktemp("elements"), positions[:cut], positions[cut:])
    mapped = ds.apply(transforms.Map(lambda row: values[row["at"]]))
    assert exactly(list(mapped)) == exactly(list(Dataset.from_elements(values))) == exactly(values)
    assert exactly(mapped.select(range(len(values))[::-1])[0]) == exactly(values[-1])
    assert exactly(list(mapped.shuffle(0).flatten_indices().take(0).concatenate(mapped))) == exactly(values)
    assert mapped.to_arrow().num_rows == len(values) and mapped.take(0).to_arrow().num_rows == 0


def test_tensors_keep_dtype_and_shape():
    torch = pytest.importorskip("torch")
    make = lambda n: {"t": torch.ones(n, 2, dtype=torch.bfloat16), "any": torch.tensor(n) if n % 2 else b""}  # noqa: E731
    assert exactly(list(Dataset.range(3).map(make))) == exactly(list(map(make, range(3))))


@dataclasses.dataclass
class Point:
    x: int


def test_other_objects_need_allow_pickle(executor):
    with pytest.raises(TypeError, match="allow_pickle=True"):
        Dataset.range(2).map(Point)
    oncemap.configure(allow_pickle=True)
    points = Dataset.range(2).map(Point).map(lambda point: Point(point.x + isinstance(point, Point)))
    assert [point.x for point in points] == [1, 2] and type(points[0]).__name__ == "Point"
    oncemap.configure(allow_pickle=False)
    with pytest.raises(PermissionError, match="holds a pickle"):
        points[0]


def test_our_transform_classes():
    class Pairs(transforms.FlatMap):
        max_fan_out = 2

        def flat_map(self, element):
            yield from range(element)

    chain = [Pairs(), transforms.MapWithIndex(lambda at, x: [at, x]), transforms.Filter(sum), transforms.Batch(2)]
    assert exactly(list(Dataset.range(3).apply(chain))) == exactly([[np.array([1, 2]), np.array([0, 1])]])
    with pytest.raises(ValueError, match=r"(?s)more than max_fan_out=2.*failed on row 3"):
        Dataset.range(4).apply(Pairs())


@pytest.mark.parametrize(
    ("action", "kind", "message"),
    [
        (lambda ds: ds.random_map(max), ValueError, "needs a seed"),
        (lambda ds: ds.apply(len), TypeError, "must return a Dataset"),
        (lambda ds: ds.apply(3), TypeError, "no function and no transform"),
        (lambda ds: ds.map(lambda n: np.ones(n)).batch(2), ValueError, "padded_batch"),
        (lambda ds: ds.map(lambda n: np.ones(n)).padded_batch(3, [1]), ValueError, "never cuts"),
        (lambda ds: ds.unbatch(), ValueError, "no first axis"),
        (lambda ds: ds.flat_map(lambda n: "text"), TypeError, "not a str"),
        (lambda ds: ds.flat_map(lambda n: Dataset.range(2).repeat()), ValueError, "endless"),
        (lambda ds: ds.repeat().materialize(), ValueError, "endless"),
        (lambda ds: ds.repeat().shuffle(1), ValueError, "buffer_size"),
        (lambda ds: ds.shuffle(100, 1), ValueError, "buffer_size="),
        (lambda ds: ds.drop_duplicates([]), ValueError, "at least one column"),
        (lambda ds: ds.batch(0), ValueError, "batch_size must be"),
        (lambda ds: ds.map(sum, batched=True), TypeError, "need elements that are dicts"),
        (lambda ds: len(ds.lazy()), TypeError, "materialize"),
    ],
)
def test_mistakes(action, kind, message):
    with pytest.raises(kind, match=message):
        action(Dataset.range(3))


def test_batching_before_sharding_is_global_and_after_it_per_host():
    ds = Dataset.range(8)
    assert list(map(plain, ds.batch(2).shard(2, 1))) == [[2, 3], [6, 7]]
    assert list(map(plain, ds.shard(2, 1).batch(2))) == [[1, 3], [5, 7]]


def test_a_buffered_shuffle_mixes_locally_and_anew_each_epoch():
    order = list(Dataset.range(10_000).shuffle(1, buffer_size=100).repeat(2))
    first, second = order[:10_000], order[10_000:]
    assert sorted(first) == sorted(second) == list(range(10_000)) and first != second
    assert all(value < at + 100 for at, value in enumerate(first)) and sum(v == at for at, v in enumerate(first)) < 200


def test_an_unseeded_shuffle_differs_each_time():
    ds = Dataset.from_dict({"n": range(100)})
    assert ds.shuffle()["n"] != ds.shuffle()["n"]


def test_reduce():
    assert Dataset.range(5).reduce(Counter(), lambda counts, n: counts + Counter([n % 2])) == {0: 3, 1: 2}


def test_interleaved_files_are_inputs(tmp_path, executor):
    paths = [write_jsonl(tmp_path / f"{name}.jsonl", [{"v": name + "1"}, {"v": name + "2"}]) for name in "ab"]

    def read():
        opened = lambda path: oncemap.load_dataset("json", data_files=path, split="train")  # noqa: E731
        return Dataset.from_elements(paths).apply(transforms.sloppy_interleave(opened, 2))["v"]

    assert read() == ["a1", "b1", "a2", "b2"]
    write_jsonl(paths[0], [{"v": "new"}])
    assert read() == ["new", "b1", "b2"]


def test_numpy_values_are_plain_to_other_tools_and_to_column_methods(tmp_path):
    ds = Dataset.from_tensor_slices(
        {"y": np.array([1, 0]), "grid": np.ones((2, 1, 2), "f4"), "pair": ([1, 2], ["a", "b"])}
    )
    expected = [{"y": 1 - at, "grid": [[1.0, 1.0]], "pair": {"0": at + 1, "1": "ab"[at]}} for at in range(2)]
    ds.to_parquet(tmp_path / "one.parquet")
    tables = [ds.to_arrow(), ds.with_format("arrow")[:], pq.read_table(tmp_path / "one.parquet")]
    assert [table.to_pylist() for table in [*tables, pq.read_table(ds.write_parquet(tmp_path / "out")[0])]] == [
        expected
    ] * 4
    assert ds.sort("y").class_encode_column("y")["y"] == ds.cast_column("y", oncemap.Value("int8"))["y"][::-1] == [0, 1]
    assert ds.with_format("numpy")[:]["grid"].shape == (2, 1, 2)


def test_element_transforms_see_the_format():
    tenfold = Dataset.from_dict({"n": [1, 2]}).with_transform(lambda batch: {"n": [10 * n for n in batch["n"]]})
    assert list(tenfold.map(transforms.Map(lambda row: row["n"]))) == [10, 20]
    assert list(tenfold.enumerate()) == list(Dataset.range(2).zip(tenfold)) == [(0, {"n": 10}), (1, {"n": 20})]
    assert list(map(plain, tenfold.padded_batch(2))) == [{"n": [10, 20]}]
    doubled = Dataset.range(3).with_transform(lambda numbers: [2 * n for n in numbers])
    assert (list(doubled), list(doubled.map(str)), list(doubled.take(-1))) == ([0, 2, 4], ["0", "2", "4"], [0, 2, 4])


def test_epochs_can_be_alike():
    noise = list(Dataset.range(2).random_map(lambda n, rng: rng.random(), seed=0).repeat(2, reseed_each_epoch=False))
    assert noise[:2] == noise[2:]


def test_a_scan_may_change_its_state_in_place():
    def add(state, n):
        state += n
        return state, state

    assert [total.item() for total in Dataset.range(6).scan(np.zeros(1), add)] == [0, 1, 3, 6, 10, 15]


def test_batches_keep_their_values_or_say_why_not():
    assert Dataset.source([2**63 + 1, 1]).batch(2)[0].tolist() == [2**63 + 1, 1]
    ds = Dataset.source([{"ids": np.ones(size, np.uint16), "n": size} for size in (1, 2)])
    assert ds.padded_batch(2, padding_values={"ids": -100, "n": None})[0]["ids"].tolist() == [[1, -100], [1, 1]]
    with pytest.raises(ValueError, match="an entry for 'n' too"):
        ds.padded_batch(2, padding_values={"ids": 0})
    with pytest.raises(ValueError, match="Cannot pad numbers with ''"):
        ds.padded_batch(2, padding_values="")
    with pytest.raises(TypeError, match="zip takes datasets"):
        ds.zip(["a", "b"])
    assert list(Dataset.from_dict({"v": [{"a": 1}, None]}).window(2)[0]["v"]) == [{"a": 1}, None]
