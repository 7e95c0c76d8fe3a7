"""The form of a loader's batches, and packing."""

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from loaders import flat
from oncemap import Dataset, concatenate_datasets
from support import exactly, in_files

SEQUENCES = st.lists(st.lists(st.integers(1, 99), min_size=1, max_size=8), min_size=1, max_size=30)


def ragged():
    ids = [[1], [2, 3, 4], [], [5, 6]]
    return Dataset.from_dict({"input_ids": ids, "labels": ids, "text": list("abcd"), "y": [0.5, 1, 2, 3]})


@pytest.mark.parametrize("format", [None, "numpy", "torch", "arrow", "pandas"])
def test_batches_are_those_that_indexing_gives(format):
    pytest.importorskip("torch") if format == "torch" else None
    columns = {"square": [[n, n] for n in range(7)], "gap": [1, 2, 3, None, 5, 6, 7], "d": [{"a": "x"}] * 7}
    columns |= {"ragged": [[1], [2], [3, 4], [5], [6], [7], []], "long": [list(range(n, n + 60)) for n in range(7)]}
    ds = Dataset.from_dict(columns)
    expected = [ds.with_format(format)[at : at + 2] for at in range(0, 7, 2)]
    assert exactly(list(ds.loader(2, format=format))) == exactly(expected)
    assert exactly(list(ds.with_format(format).iter(2))) == exactly(expected)


def test_writing_to_a_batch_changes_no_data():
    numbers = np.arange(6)
    ds = Dataset.from_arrow(pa.table({"n": numbers}))
    for batches in (ds.loader(6, format="numpy", num_epochs=2), ds.with_format("numpy").iter(3)):
        for batch in batches:
            assert batch["n"].min() >= 0
            batch["n"][:] = -1
    assert numbers.tolist() == list(ds["n"]) == list(range(6))


def test_collate_functions_transforms_and_single_rows():
    ds = ragged().select_columns("text")
    assert list(ds.loader(3, collate_fn=lambda rows: "".join(row["text"] for row in rows))) == ["abc", "d"]
    sized = ds.with_transform(lambda batch: {"size": [len(batch["text"])] * len(batch["text"])})
    assert list(sized.loader(3)) == [{"size": [3, 3, 3]}, {"size": [1]}]
    assert list(ds.batch(2).loader(None, rank=1, world_size=2)) == [{"text": ["c", "d"]}]


def test_padding():
    first, second = ragged().loader(2, pad={"labels": -100}, format="numpy")
    assert first["input_ids"].tolist() == [[1, 0, 0], [2, 3, 4]] and first["y"].tolist() == [0.5, 1]
    assert second["labels"].tolist() == [[-100, -100], [5, 6]] and second["labels"].dtype == np.int64
    assert next(iter(ragged().loader(1, pad_to_multiple_of=4)))["input_ids"] == [[1, 0, 0, 0]]
    small = Dataset.from_arrow(pa.table({"u": pa.array([[1], [2, 3]], pa.list_(pa.uint16())), "boxes": [[], [[1, 2]]]}))
    assert list(small.loader(2, pad={"u": -1})) == [{"u": [[1, -1], [2, 3]], "boxes": [[[0, 0]], [[1, 2]]]}]
    assert next(iter(ragged().loader(1, pad={"labels": None}, pad_to_multiple_of=2)))["labels"] == [[1]]
    emptied = Dataset.range(1).lazy().random_map(lambda n, rng: {"ids": []}, seed=0)
    assert next(iter(emptied.loader(1, pad=True)))["ids"].dtype == np.int64
    with pytest.raises(ValueError, match="no column 'label'"):
        list(ragged().loader(2, pad={"label": 0}))


def test_elements_are_stacked_and_keep_their_types():
    torch = pytest.importorskip("torch")
    elements = [{"image": np.full((2, 2), n, np.uint8), "pair": (n, [0.5] * n), "raw": b"a\0"} for n in (1, 2)]
    ds = Dataset.from_elements(elements)
    (batch,) = ds.loader(2, pad=True)
    assert batch["image"].dtype == np.uint8 and batch["image"].shape == (2, 2, 2) and batch["raw"] == [b"a\0"] * 2
    assert exactly(batch["pair"]) == exactly((np.array([1, 2]), np.array([[0.5, 0], [0.5, 0.5]])))
    (batch,) = ds.loader(2, pad=True, format="torch")
    assert (batch["image"].dtype, batch["pair"][1].dtype) == (torch.uint8, torch.float32)
    with pytest.raises(ValueError, match="pad=True or a collate_fn for the values in 'pair'"):
        list(ds.loader(2))
    assert exactly(list(Dataset.range(3).loader(2))) == exactly([np.array([0, 1]), np.array([2])])
    tensors = ragged().with_format("torch", ["y"]).lazy().random_map(lambda row, rng: row["y"] * 2, seed=0)
    assert torch.equal(next(iter(tensors.loader(2))), torch.tensor([1.0, 2.0]))


@pytest.mark.parametrize("blocks", [1, 16])
def test_grouping_by_length_spares_most_of_the_padding(blocks):
    lengths = np.array_split(np.random.default_rng(0).integers(1, 100, 4096), blocks)
    ds = concatenate_datasets([Dataset.from_dict({"ids": [[1] * n for n in some]}) for some in lengths])

    def widths(**options):
        loader = ds.loader(16, shuffle=True, pad=True, format="numpy", rank=1, world_size=2, **options)
        batches = [batch["ids"] for batch in loader]
        return [batch.shape[1] for batch in batches], 1 - sum(map(np.sum, batches)) / sum(map(np.size, batches))

    grouped, waste = widths(group_by_length="ids")
    assert waste < 0.1 < 0.4 < widths()[1] and abs(np.corrcoef(grouped[:-1], grouped[1:])[0, 1]) < 0.3


@settings(max_examples=25)
@given(SEQUENCES, st.integers(8, 14), st.integers(1, 4))
def test_packing_is_grains(sequences, length, bins):
    grain = pytest.importorskip("grain")
    rows = [{"a": np.array(each), "b": np.array(each[::2])} for each in sequences]
    source, lengths = grain.MapDataset.source(rows), {"a": length, "b": 5}
    first_fit = grain.experimental.FirstFitPackIterDataset(
        source.to_iter_dataset(), length_struct=lengths, num_packing_bins=bins, shuffle_bins=False
    )
    split = grain.experimental.ConcatThenSplitIterDataset(
        source.map(lambda row: {"a": row["a"]}).to_iter_dataset(), length_struct={"a": length - 5}
    )
    for ds in (Dataset.from_list(rows), Dataset.from_elements(rows).lazy()):
        for ours, theirs in [
            (ds.pack(lengths, strategy="first_fit", num_bins=bins), first_fit),
            (ds.pack(length - 5, "a"), split),
        ]:
            assert ours.to_list() == [{name: values.tolist() for name, values in row.items()} for row in theirs]


def test_packing_loses_no_token_and_is_cached_by_block(tmp_path, executor):
    files = [[{"input_ids": [n + 1] * n, "labels": [n + 1] * n, "id": n} for n in range(9 + file)] for file in range(3)]
    packed = in_files(tmp_path / "in", *files).pack(16, pad={"labels": -100})
    assert len(packed.column_names) == 6 and {len(row) for row in packed["labels"]} == {16}
    assert [n for n in flat(packed["labels"]) if n != -100] == flat(row["labels"] for row in flat(files))
    again = in_files(tmp_path / "in", *files, files[0][::-1]).pack(16, pad={"labels": -100})
    assert again.stats()[-1].blocks_reused == 3


def test_what_cannot_be_packed():
    for attempt, message in [
        (lambda: ragged().pack(2, strategy="first_fit"), "In row 1, 'input_ids' has 3 values, more than the length 2"),
        (lambda: ragged().add_column("other", [[1]] * 4).pack(4), "In row 1, 'other' has 1 values"),
        (lambda: ragged().pack(4, "text"), "'text' holds string"),
        (lambda: ragged().pack(4, "absent"), "no column 'absent'"),
        (lambda: ragged().select_columns("text").pack(4), "Tokenize first"),
        (lambda: Dataset.from_dict({"a": [[1, None]]}).pack(4), "holds a None"),
    ]:
        with pytest.raises(ValueError, match=message):
            attempt()
    assert len(Dataset.from_dict({"a": [[], None]}).pack(4)) == 0
