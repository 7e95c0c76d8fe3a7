"""What earlier releases stored still opens. make.py wrote the archives."""

import json
import shutil
import sys
import uuid

import fsspec
import pytest

import oncemap
from formats import recipes
from oncemap import load_dataset, load_from_disk
from support import exactly

RELEASES = ["0.1.0", "0.2.0", "0.3.0"]
WITH_MARKERS, WITH_LOADERS = RELEASES[1:], RELEASES[2:]


@pytest.fixture
def stored(release, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, value in recipes.VARIABLES.items():
        monkeypatch.setenv(name, value)
    recipes.write_inputs()
    return recipes.unpack(release, tmp_path / "stored")


@pytest.fixture
def old_cache(stored):
    python = f"{sys.version_info.major}.{sys.version_info.minor}"
    if python not in (stored / "pythons.txt").read_text().split():
        pytest.skip(f"Keys hold Python's version, and make.py has not been run with {python}.")
    return stored / "cache"


def rows_of(datasets):
    return {name: exactly(ds.to_list()) for name, ds in datasets.items()}


@pytest.mark.parametrize("release", RELEASES)
def test_a_cache_spares_every_call_until_an_input_changes(old_cache, tmp_path, capsys):
    fresh = rows_of(recipes.steps())
    assert recipes.CALL in capsys.readouterr().out
    oncemap.configure(cache=old_cache)
    datasets = recipes.steps()
    assert rows_of(datasets) == fresh
    assert [step.blocks_reused for step in datasets["parsed"].stats()] == [1, 1]
    assert datasets["map"]["words"] == [3, 3, 2] and datasets["inputs"][0]["text"] == "> a good film!"
    assert exactly(datasets["values"][0]["packed"]) == exactly(recipes.values()["packed"][0])
    shutil.rmtree(old_cache / "v1/steps")  # Without manifests, the block records have to do.
    assert rows_of(recipes.steps()) == fresh
    assert recipes.CALL not in capsys.readouterr().out

    (tmp_path / "prefix.txt").write_text("< ")
    assert recipes.steps()["inputs"][0]["text"] == "< a good film!"


@pytest.mark.parametrize("release", WITH_LOADERS)
def test_the_local_tier_spares_downloading_and_decoding(stored, monkeypatch):
    def copies():
        return {path.name: path.stat().st_ino for path in stored.glob("xdg/oncemap/tier/*/*")}

    fresh, before = recipes.batches_from_a_bucket(), copies()
    objects = list(stored.glob("bucket/v1/objects/*/*"))
    assert 0 < len(objects) < len(before)
    for path in objects:
        path.write_bytes(b"damaged")
    bucket = f"memory://{uuid.uuid4().hex}"
    fsspec.filesystem("memory").put(str(stored / "bucket"), bucket, recursive=True)
    monkeypatch.setenv("XDG_CACHE_HOME", str(stored / "xdg"))
    oncemap.configure(cache=bucket)
    assert recipes.batches_from_a_bucket() == fresh and copies() == before


@pytest.mark.parametrize(
    ("release", "name"),
    [(release, "parquet") for release in RELEASES]
    + [(release, name) for release in WITH_MARKERS for name in ("partitioned", "json", "csv", "tfrecord")],
)
def test_an_output_loads(stored, name):
    ds = load_dataset(str(stored / "outputs" / name), split="train")
    expected = recipes.reviews().remove_columns(["score"] * (name == "tfrecord"))
    assert exactly(ds.to_list()) == exactly(expected.to_list())
    assert ds.features["label"] == recipes.LABELS


@pytest.mark.parametrize("release", WITH_MARKERS)
def test_a_repeated_write_finds_its_output_finished(stored):
    def files():
        return {path: path.stat().st_ino for path in stored.glob("outputs/**/*.parquet")}

    before = files()
    recipes.write_outputs(stored / "outputs")
    assert len(before) == 3 and files() == before


def test_a_saved_dataset_of_a_later_version_is_refused(tmp_path):
    recipes.reviews().save_to_disk(tmp_path / "saved")
    state = tmp_path / "saved/state.json"
    state.write_text(json.dumps(json.loads(state.read_text()) | {"oncemap": {"version": 2}}))
    with pytest.raises(ValueError, match="later release"):
        load_from_disk(tmp_path / "saved")


@pytest.mark.parametrize("release", WITH_MARKERS)
def test_saved_datasets_load(stored):
    saved, splits = (load_from_disk(stored / "outputs" / name) for name in ("saved", "splits"))
    assert (saved.format["type"], saved.format["columns"]) == ("numpy", ["label"])
    assert saved.with_format(None).to_list() == recipes.ROWS and saved.features == recipes.reviews().features
    assert {name: ds.to_list() for name, ds in splits.items()} == {"train": recipes.ROWS[:2], "test": recipes.ROWS[2:]}


@pytest.mark.parametrize("name", recipes.LOADERS)
@pytest.mark.parametrize("release", WITH_LOADERS)
def test_a_loader_resumes_with_the_recorded_batches(stored, name):
    recorded = json.loads((stored / "loaders.json").read_text())[name]
    for loader, before, after in zip(recipes.loaders(name), recorded["before"], recorded["after"], strict=True):
        assert recipes.numbers_in(loader, len(before)) == before
        loader.load_state_dict(recorded["state"])
        assert after and recipes.numbers_in(loader) == after


def test_paged_manifests_open(tmp_path):
    assert recipes.paged() == ([0, 1, 2, 3, 4], [5, 5])
    oncemap.configure(cache=recipes.unpack("0.3.0-paged", tmp_path / "stored"))
    for shelf in ("blocks", "sources"):
        shutil.rmtree(tmp_path / "stored/v1" / shelf)
    assert recipes.paged() == ([0, 1, 2, 3, 4], [0, 0])


def test_forerunners_spare_every_look_up(tmp_path):
    oncemap.configure(cache=recipes.unpack("0.4.0-forerunners", tmp_path / "stored"))
    ds = recipes.counted_files(8)
    assert [step.executor for step in ds.stats()] == [None, None] and ds["words"] == list(range(8))
