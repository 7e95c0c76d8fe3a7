"""What the fixtures are made from. An edit to the data or to a function here needs new fixtures: see make.py."""

import datetime
import gzip
import io
import os
import tarfile
from decimal import Decimal
from itertools import islice
from pathlib import Path
from unittest.mock import patch

import fsspec
import numpy as np

import oncemap
from oncemap import ClassLabel, Dataset, DatasetDict, concatenate_datasets, load_dataset

CALL = "call\n"  # what each function prints
VARIABLES = {"FIXTURE_SUFFIX": "!"}

ROWS = [
    {"text": "a good film", "label": 1, "score": 0.5, "language": "en"},
    {"text": "the plot, alas", "label": 0, "score": None, "language": "en"},
    {"text": "très bien", "label": 1, "score": 2.25, "language": "fr"},
]
LABELS = ClassLabel(names=["neg", "pos"])


def values():
    """A column for each way to store a value. The last holds most of the extensions of MessagePack."""
    noon = datetime.datetime(2020, 1, 2, 12)
    packed = [2**70, "é", (1, "a"), {1: 2}, {3}, frozenset({4}), np.arange(2, dtype="i1"), np.float32(0.5)]
    packed += [noon, noon.date(), noon.time(), datetime.timedelta(1, 2, 3), Decimal("1.50"), 1j]
    return {
        "numbers": [1, 2.5],
        "json": [1, "a"],
        "tuple": [(1, "a"), (2, "b")],
        "scalar": [np.int8(1), np.int8(2)],
        "tensor": [np.ones((1, 2), "f4"), np.zeros((2, 1), "f4")],
        "packed": [packed, None],
    }


def count_words(row):
    print("call")
    return {"words": len(row["text"].split())}


def is_positive(row):
    print("call")
    return row["label"] == 1


def split_words(batch):
    print("call")
    return {"word": [word for text in batch["text"] for word in text.split()]}


def number(row, index):
    print("call")
    return {"index": index}


def decorate(row):
    print("call")
    with open("prefix.txt") as file:
        return {"text": file.read() + row["text"] + os.environ["FIXTURE_SUFFIX"]}


def value_at(position, element):
    print("call")
    return {name: column[position] for name, column in values().items()}


def write_inputs():
    """Into the working folder."""
    Path("prefix.txt").write_text("> ")
    Path("reviews.jsonl").write_text('{"text": "so so", "label": 1}\n{"text": "no", "label": 0}\n')
    Path("counts.csv").write_text("n\n1\n2\n3\n")


def steps():
    memory, parsed = Dataset.from_list(ROWS), load_dataset("json", data_files="reviews.jsonl", split="train")
    return {
        "map": memory.map(count_words),
        "filter": memory.filter(is_positive).map(number, with_indices=True),
        "batched": memory.map(split_words, batched=True, remove_columns=memory.column_names),
        "inputs": memory.map(decorate),
        "parsed": parsed.map(count_words),
        # This keeps NumPy's version out of the key.
        "values": Dataset.range(2).map_with_index(value_at, new_fingerprint="1"),
    }


def counted_files(count):
    """The files have one name and version wherever they are made."""
    memory = fsspec.filesystem("memory")
    for number in range(count):
        memory.pipe(name := f"/fixture/{number}.jsonl", b'{"text": "%s"}' % (b"word " * number))
        memory.store[name].created = datetime.datetime(2020, 1, 2, tzinfo=datetime.UTC)
    ds = load_dataset("json", data_files=f"memory://fixture/[0-{count - 1}].jsonl", split="train")
    return ds.map(count_words, new_fingerprint="1")


def paged():
    """A load and a map whose manifests are in pages."""
    from oncemap import paging

    with patch.multiple(paging, MANY_BLOCKS=2, PAGE_BLOCKS=2):
        ds = counted_files(5)
        return ds["words"][:], [step.rows_computed for step in ds.stats()]


def batches_from_a_bucket():
    """With a remote cache, this leaves both kinds of copy in the local tier."""
    return list(load_dataset("csv", data_files="counts.csv", split="train").loader(2, shuffle=True))


def reviews():
    return Dataset.from_list(ROWS).cast_column("label", LABELS)


def write_outputs(folder):
    ds = reviews()
    ds.write_parquet(folder / "parquet")
    if oncemap.__version__ != "0.1.0":
        ds.write_parquet(folder / "partitioned", partition_by="language")
        ds.write_json(folder / "json", compression="gzip")
        ds.write_csv(folder / "csv", sep=";")
        ds.remove_columns("score").write_tfrecord(folder / "tfrecord")
        ds.with_format("numpy", ["label"]).save_to_disk(folder / "saved", num_shards=2)
        DatasetDict(train=ds.select([0, 1]), test=ds.select([2])).save_to_disk(folder / "splits")


def _in_blocks(count, rows, first=0):
    """Blocks of `rows` to `rows + 2` rows. "n" counts the rows."""
    blocks = []
    for block in range(count):
        numbers = range(first, first := first + rows + block % 3)
        blocks.append(Dataset.from_dict({"n": list(numbers), "tokens": [[n] * (n * 7 % 11) for n in numbers]}))
    return concatenate_datasets(blocks)


# Each gives a dataset, and the loader's arguments.
LOADERS = {
    "in order": lambda: (_in_blocks(2, 10), {"shuffle": False}),
    "one block": lambda: (_in_blocks(1, 50), {}),
    "few blocks": lambda: (_in_blocks(5, 10), {}),
    "many blocks": lambda: (_in_blocks(40, 3), {"shuffle_blocks": 16}),
    "more blocks than the default": lambda: (_in_blocks(130, 1), {}),
    "mix": lambda: (Dataset.mix([_in_blocks(9, 4), _in_blocks(4, 10, first=1000)], [3, 1]), {}),
    "group_by_length": lambda: (_in_blocks(4, 140), {"group_by_length": "tokens"}),
}


def loaders(name):
    """Two ranks, for two epochs."""
    ds, options = LOADERS[name]()
    options = {"shuffle": True, "seed": 7, "num_epochs": 2, "world_size": 2} | options
    return [ds.loader(4, rank=rank, **options) for rank in range(2)]


def numbers_in(batches, count=None):
    return [batch["n"] for batch in islice(batches, count)]


def archive_of(release):
    return Path(__file__).with_name(f"{release}.tar.gz")


def unpack(release, folder):
    with tarfile.open(archive_of(release)) as archive:
        for member in archive:
            (folder / member.name).parent.mkdir(parents=True, exist_ok=True)
            (folder / member.name).write_bytes(archive.extractfile(member).read())
    return folder


def pack(folder, release):
    """Without owners or times."""
    with tarfile.open(fileobj=(packed := io.BytesIO()), mode="w") as archive:
        for path in sorted(filter(Path.is_file, folder.rglob("*"))):
            member = tarfile.TarInfo(path.relative_to(folder).as_posix())
            member.size = path.stat().st_size
            archive.addfile(member, io.BytesIO(path.read_bytes()))
    archive_of(release).write_bytes(gzip.compress(packed.getvalue(), mtime=0))
