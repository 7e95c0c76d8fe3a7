import io
import os
import zipfile

import numpy as np
import PIL.Image
import pytest
import soundfile

from oncemap import (
    Audio,
    ClassLabel,
    Dataset,
    Features,
    Image,
    MalformedFileError,
    Value,
    concatenate_datasets,
    load_dataset,
    load_from_disk,
)


def picture(shade, size=(4, 3)):
    return PIL.Image.new("RGB", size, (shade, 0, 0))


def pictures(root, names):
    for shade, name in enumerate(names):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        picture(shade).save(root / name, "PNG")
    return str(root)


def plain(ds):
    return [{name: np.asarray(value).tolist() for name, value in row.items()} for row in ds]


@pytest.mark.parametrize(
    ("names", "metadata"),
    [
        (["train/dog/1.png", "train/cat/2.PNG", "test/cat/3.png"], None),
        (["a.png", "b.png"], None),
        (["train/x/a.png", "train/b.png"], ("train/metadata.csv", "file_name,text\nb.png,bee\nx/a.png,ay\n")),
        (["a.png", "b.png"], ("metadata.jsonl", '{"in_file_name": "a.png", "out_file_name": "b.png", "n": 1}')),
    ],
)
def test_image_folders_give_the_rows_of_datasets(tmp_path, hf, names, metadata):
    root = pictures(tmp_path / "data", names)
    if metadata:
        (tmp_path / "data" / metadata[0]).write_text(metadata[1])
    theirs = hf.load_dataset("imagefolder", data_dir=root, cache_dir=tmp_path / "hf")
    for ours in (load_dataset("imagefolder", data_dir=root), load_dataset(root)):
        assert {name: plain(ds) for name, ds in ours.items()} == {name: plain(ds) for name, ds in theirs.items()}
        assert repr(ours["train"].features.get("label")) == repr(theirs["train"].features.get("label"))


def test_labels_go_by_name_and_metadata_may_span_splits(tmp_path):
    root = pictures(tmp_path / "data", ["train/cat/1.png", "train/dog/2.png", "test/dog/3.png"])
    for label, values in [(ClassLabel(names=["dog", "ant", "cat"]), [2, 0]), (Value("string"), ["cat", "dog"])]:
        assert load_dataset(root, split="train", features=Features(image=Image(), label=label))["label"] == values
    (tmp_path / "data/metadata.csv").write_text("file_name,n\ntrain/dog/2.png,2\ntest/dog/3.png,3\ntrain/cat/1.png,1\n")
    assert {name: list(ds["n"]) for name, ds in load_dataset(root).items()} == {"train": [2, 1], "test": [3]}


def test_metadata_that_names_no_file(tmp_path):
    root = pictures(tmp_path / "data", ["a.png"])
    (tmp_path / "data/metadata.csv").write_text("file_name,n\na.png,1\n../b.png,2\n")
    with pytest.raises(MalformedFileError, match=r"metadata.csv, line 3: there is no file '../b.png'"):
        load_dataset(root)


def test_a_map_over_images_stores_labels_and_computes_new_files_alone(tmp_path, calls, executor):
    def run():
        ds = load_dataset("imagefolder", data_dir=tmp_path / "data", split="train")
        return ds.map(lambda row: calls.note() or {**row, "width": row["image"].width})

    (tmp_path / "data").mkdir()
    for number in range(40):
        PIL.Image.frombytes("L", (200, 200), os.urandom(40_000)).save(tmp_path / f"data/{number:02}.png")
    assert run()["width"] == [200] * 40 and calls.take() == 40
    assert sum(file.stat().st_size for file in (tmp_path / "cache").rglob("*") if file.is_file()) < 20_000
    picture(1).save(tmp_path / "data/20b.png")
    assert run()["width"] == [200] * 21 + [4] + [200] * 19 and calls.take() == 1


def test_images_through_transforms_and_formats(tmp_path):
    def shrink(row):
        row["image"].thumbnail((2, 2))
        return row

    ds = Dataset.from_dict({"image": [picture(9), None, picture(200)]})
    assert ds.features["image"] == Image() and ds[1] == {"image": None}
    ds = ds.filter(lambda row: row["image"] is not None).shuffle(1)
    assert {image.size for image in ds.map(shrink)["image"]} == {(2, 2)}
    assert ds.cast_column("image", Image(mode="L"))[0]["image"].mode == "L"
    assert ds.cast_column("image", Image(decode=False))[0]["image"]["bytes"].startswith(b"\x89PNG")
    assert ds.with_format("numpy")[:]["image"].shape == (2, 3, 4, 3)
    assert ds.batch(2)[0]["image"][1].size == (4, 3) and Dataset.from_arrow(ds.to_arrow()).features == ds.features
    pytest.importorskip("torch")
    assert ds.with_format("torch")[0]["image"].shape == (3, 3, 4)


def test_paths_as_images_are_never_stale_and_are_saved_whole(tmp_path):
    def shades():
        return ds.map(lambda row: {"red": row["image"].getpixel((0, 0))[0]})["red"]

    picture(1).save(path := tmp_path / "a.png")
    ds = Dataset.from_dict({"image": [str(path)]}).cast_column("image", Image())
    assert shades() == [1]
    ds.save_to_disk(tmp_path / "saved")
    picture(2).save(path)
    assert shades() == [2]
    ds.save_to_disk(tmp_path / "saved", overwrite=True)
    path.unlink()
    assert load_from_disk(tmp_path / "saved")[0]["image"].getpixel((0, 0)) == (2, 0, 0)


def test_a_path_to_something_else_is_not_written_out(tmp_path):
    (tmp_path / "credentials").write_text("private")
    ds = Dataset.from_dict({"image": [f"{tmp_path}/credentials"]}).cast_column("image", Image())
    with pytest.raises(ValueError, match=r"Cannot decode .*credentials"):
        ds.write_parquet(tmp_path / "out")


def test_a_damaged_image_is_named(tmp_path):
    root = pictures(tmp_path / "data", ["a.png", "c.png"])
    (tmp_path / "data/b.png").write_bytes(b"oops")
    ds = load_dataset(root, split="train")
    assert ds[2]["image"].size == (4, 3)
    with pytest.raises(ValueError, match=r"Cannot decode .*b\.png as image"):
        ds.map(lambda row: {"width": row["image"].width})


def test_audio_and_other_files_in_a_zip(tmp_path):
    wave = np.sin(np.arange(800) / 10, dtype="f4") / 2
    soundfile.write(sound := io.BytesIO(), np.stack([wave, wave], 1), 8000, "FLOAT", format="WAV")
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr("no/1.wav", sound.getvalue())
        archive.writestr("yes/2.wav", sound.getvalue())
    ds = load_dataset(tmp_path / "a.zip", split="train")
    assert ds.features == {"audio": Audio(), "label": ClassLabel(names=["no", "yes"])}
    assert ds[1]["audio"]["sampling_rate"] == 8000 and np.array_equal(ds[1]["audio"]["array"], wave)
    faster = ds.cast_column("audio", Audio(sampling_rate=16_000))
    assert np.allclose(faster[0]["audio"]["array"][100:-100:2], wave[50:-50], atol=1e-2)
    assert faster.map(lambda row: {"n": len(row["audio"]["array"])})["n"] == [1600, 1600]
    made = Dataset.from_dict({"audio": [{"array": wave, "sampling_rate": 8000}]}).cast_column("audio", Audio())
    assert np.array_equal(made[0]["audio"]["array"], wave)
    files = load_dataset("filefolder", data_files=tmp_path / "a.zip", split="train", drop_labels=True)
    assert files[0] == {"file": {"bytes": sound.getvalue(), "path": f"{tmp_path}/a.zip/no/1.wav"}}


def test_a_relative_path_is_of_the_working_folder(tmp_path, monkeypatch):
    for shade in (1, 2):
        (tmp_path / str(shade)).mkdir()
        monkeypatch.chdir(tmp_path / str(shade))
        picture(shade).save("x.png")
        ds = Dataset.from_dict({"image": ["x.png"]}).cast_column("image", Image())
        assert ds.map(lambda row: {"v": row["image"].getpixel((0, 0))[0]})["v"] == [shade]
        ds.save_to_disk("saved")
        assert load_from_disk("saved")[0]["image"].getpixel((0, 0))[0] == shade


def test_columns_that_are_decoded_otherwise_are_not_joined():
    ds = Dataset.from_dict({"image": ["x.png"]})
    with pytest.raises(ValueError, match="'image' is decoded with other options in dataset 1"):
        concatenate_datasets([ds.cast_column("image", Image(mode)) for mode in (None, "L")])


def test_pixels_and_samples_are_stored_as_they_are():
    mask = PIL.Image.frombytes("P", (4, 1), bytes([0, 1, 2, 255]))
    mask.putpalette([0, 0, 0, 9, 9, 9, 99, 99, 99])
    images = [Dataset.from_dict({"v": [value]}).cast_column("v", Image()) for value in (mask, [[500]], [[-70_000]])]
    assert [plain(ds)[0]["v"] for ds in images] == [[[0, 1, 2, 255]], [[500]], [[-70_000]]]
    frames = np.arange(40, dtype=np.float32).reshape(20, 2)
    sounds = Dataset.from_dict({"v": [{"array": each, "sampling_rate": 16_000} for each in (frames, frames.T)]})
    heard = sounds.cast_column("v", Audio(16e3, num_channels=2))
    assert [row["v"]["array"].tolist() for row in heard] == [frames.T.tolist()] * 2
