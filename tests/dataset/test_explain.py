import pytest

from oncemap import load_dataset
from support import in_files, run_script, write_jsonl

SCRIPT = """
import oncemap, utils
API_KEY, PIN, LIMIT = "hunter2", 1234, 5
def clean(row):
    return {"text": utils.normalize(row["text"], max_length=512), "signed": len(API_KEY) + PIN + LIMIT}
def count(row, add):
    return {"size": len(row["text"]) + add}
def negate(row):
    return {"n": -row["n"]}
ds = oncemap.load_dataset("json", data_files="*.jsonl", split="train")
print(ds.map(clean).map(count, fn_kwargs={"add": 1}).map(negate).explain())
"""
UTILS = "def normalize(text, max_length): return text.lower()[:max_length]"


@pytest.mark.parametrize(
    ("old", "new", "lines"),
    [
        (
            "lower",
            "upper",
            ["clean): recomputed, utils.normalize changed", "count): recomputed, column 'text' changed"],
        ),
        ("=512", "=128", ["clean): recomputed, max_length: 512 → 128, clean changed"]),
        ("1234, 5", "1234, 6", ["clean): recomputed, LIMIT: 5 → 6"]),
        ('"hunter2", 1234', '"hunter3", 4321', ["clean): recomputed, API_KEY changed, PIN changed"]),
        ('"add": 1', '"add": 2', ["count): recomputed, add: 1 → 2"]),
        ("(negate)", "(negate, load_from_cache_file=False)", ["negate): recomputed, load_from_cache_file=False"]),
    ],
)
def test_the_edit_is_named(tmp_path, old, new, lines):
    write_jsonl(tmp_path / "a.jsonl", [{"n": 1, "text": "Word"}])
    (tmp_path / "utils.py").write_text(UTILS)
    first = run_script(SCRIPT, tmp_path)
    assert first.stdout.count("computed, first run") == 4 and first.stderr == ""
    (tmp_path / "utils.py").write_text(UTILS.replace(old, new))
    second = run_script(SCRIPT.replace(old, new), tmp_path)
    lines = [f"map({line}" for line in lines]
    assert [line for line in second.stdout.splitlines() if not line.endswith(": reused")] == lines
    assert second.stderr.splitlines() == [line.replace("recomputed", "recomputing") for line in lines]
    assert not any(b"hunter" in path.read_bytes() for path in (tmp_path / "cache").rglob("*") if path.is_file())


def test_a_new_file_is_named(tmp_path):
    (tmp_path / "utils.py").write_text(UTILS)
    for count in (19, 20):
        for number in range(count):
            if not (tmp_path / f"{number}.jsonl").exists():
                write_jsonl(tmp_path / f"{number}.jsonl", [{"n": number, "text": str(number)}])
        output = run_script(SCRIPT, tmp_path).stdout
    assert output.count("recomputed 1 of 20 blocks, 1 of 20 files is new") == 4


def test_a_new_file_that_widens_a_type(tmp_path):
    def doubled(row):
        return {"m": row["n"] * 2}

    in_files(tmp_path / "in", [{"n": 1}]).map(doubled)
    assert (
        "the type of 'n': int64 → double" in in_files(tmp_path / "in", [{"n": 1}], [{"n": 1.5}]).map(doubled).explain()
    )


def test_another_split_is_no_earlier_run(tmp_path):
    files = {name: write_jsonl(tmp_path / f"{name}.jsonl", [{"text": name}]) for name in ("train", "test")}
    splits = load_dataset("json", data_files=files).map(lambda row: {"size": len(row["text"])})
    assert [split.explain().count("computed, first run") for split in splits.values()] == [2, 2]
