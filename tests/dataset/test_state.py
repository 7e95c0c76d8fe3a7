"""Hidden state, randomness, and the code that workers really run."""

# ruff: noqa: E501

import asyncio
import contextlib
import functools
import importlib
import os
import pkgutil
import random
import sqlite3
import sys
import tempfile
import uuid
import warnings
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pyarrow as pa
import pyarrow.dataset
import pyarrow.fs
import pyarrow.parquet as pq
import pytest

import oncemap
from oncemap import Dataset, DatasetDict
from support import in_files, run_script, write_parquet

ROWS = [{"word": word} for word in "abacbdab"]


@pytest.fixture
def ds(tmp_path):
    return in_files(tmp_path / "data", ROWS[:3], ROWS[3:6], ROWS[6:])


CARRYING = {
    "set of seen": "seen = set()\ndef fn(w):\n  new = w not in seen\n  seen.add(w)\n  return new",
    "dict of seen": "seen = {}\ndef fn(w):\n  if w in seen: return False\n  seen[w] = 1\n  return True",
    "counter": "n = 0\ndef fn(w):\n  global n\n  n += 1\n  return n",
    "previous": "last = None\ndef fn(w):\n  global last\n  if last is None: last = w\n  old, last = last, w\n  return old",
    "previous, early return": "last = None\ndef fn(w):\n  global last\n  if last is None:\n    last = w\n    return ''\n  old, last = last, w\n  return old",
    "previous, by else": "last = ''\ndef fn(w):\n  global last\n  if not last: old = last = w\n  else: old, last = last, w\n  return old",
    "previous of a key": "last = {}\ndef fn(w):\n  if w not in last:\n    last[w] = 0\n    return 0\n  last[w] = n = last[w] + 1\n  return n",
    "best": "top = None\ndef fn(w):\n  global top\n  if top is None or w > top: top = w\n  return top",
    "vocabulary": "ids = {}\nfn = lambda w: ids.setdefault(w, len(ids))",
    "default vocabulary": "ids = defaultdict(lambda: len(ids))\nfn = lambda w: ids[w]",
    "tally": "c = Counter()\ndef fn(w):\n  c[w] += 1\n  return c[w]",
    "tally by get": "c = {}\ndef fn(w):\n  c[w] = c.get(w, 0) + 1\n  return c[w]",
    "cap": "c = {}\ndef fn(w):\n  n = c.get(w, 0)\n  if n >= 2: return False\n  c[w] = n + 1\n  return True",
    "seen by get": "seen = {}\ndef fn(w):\n  if seen.get(w): return False\n  seen[w] = True\n  return True",
    "seen by group": "groups = defaultdict(set)\ndef fn(w):\n  own = groups[0]\n  new = w not in own\n  own.add(w)\n  return new",
    "attribute": "class F:\n  n = 0\n  def __call__(self, w):\n    self.n += 1\n    return self.n\nfn = F()",
    "list attribute": "class F:\n  def __call__(s, w):\n    s.l.append(w)\n    return len(s.l)\nfn = F(); fn.l = []",
    "passed on": "seen = set()\ndef add(s, w):\n  s.add(w)\n  return len(s)\nfn = lambda w: add(seen, w)",
    "under another name": "seen = []\ndef fn(w):\n  mine = seen\n  mine.append(w)\n  return len(mine)",
    "default argument": "def fn(w, seen=set()):\n  seen.add(w)\n  return len(seen)",
    "iterator": "ids = iter(range(99))\nfn = lambda w: next(ids)",
    "generator of its own": "rng = random.Random(1)\nfn = lambda w: rng.random()",
    "numpy generator": "rng = np.random.default_rng(1)\nfn = lambda w: rng.random()",
}
HARMLESS = {
    "lazy global": "m = None\ndef fn(w):\n  global m\n  if m is None: m = str.upper\n  return m(w)",
    "lazy pair": "a = b = None\ndef fn(w):\n  global a, b\n  if not a: a, b = 'x', 'y'\n  return a + w + b",
    "lazy attribute": "class F:\n  m = None\n  def __call__(s, w):\n    if s.m is None: s.m = 'x'\n    return s.m + w\nfn = F()",
    "lazy by hasattr": "class F:\n  def __call__(s, w):\n    if not hasattr(s, 'm'): s.m = 'x'\n    return s.m + w\nfn = F()",
    "memo": "memo = {}\ndef fn(w):\n  if w not in memo: memo[w] = w * 2\n  return memo[w]",
    "memo, early return": "memo = {}\ndef fn(w):\n  if w in memo: return memo[w]\n  memo[w] = v = w * 2\n  return v",
    "memo by get": "memo = {}\ndef fn(w):\n  v = memo.get(w)\n  if v is None: v = memo[w] = w * 2\n  return v",
    "memo, tested by get": "memo = {}\ndef fn(w):\n  if memo.get(w) is None: memo[w] = w * 2\n  return memo[w]",
    "memo by a mark": "memo = {}\ndef fn(w):\n  v = memo.get(w + '!', -1)\n  if v == -1: v = memo[w + '!'] = w + w\n  return v",
    "memo by group": "memo = defaultdict(dict)\ndef fn(w):\n  own = memo[0]\n  if w not in own: own[w] = w * 2\n  return own[w]",
    "table with a default": "T = defaultdict(list, a=[1])\nfn = lambda w: len(T[w])",
    "memo by except": "memo = {}\ndef fn(w):\n  try: return memo[w]\n  except KeyError: memo[w] = w * 2\n  return memo[w]",
    "lru_cache": "fn = functools.cache(lambda w: w * 2)",
    "retried": "import tenacity\nfn = tenacity.retry(stop=tenacity.stop_after_attempt(2))(lambda w: w * 2)",
    "scratch attribute": "class F:\n  def __call__(s, w):\n    s.parts = []\n    s.parts.append(w)\n    return s.parts[0]\nfn = F()",
    "inner class": "def fn(w):\n  class C: k: int = 1\n  return C.k",
    "local state": "def fn(w):\n  seen = []\n  seen.append(w)\n  return seen",
    "table that is passed on": "T = {'a': 1}\ndef get(t, w):\n  out = []\n  out.append(t.get(w))\n  return out\nfn = lambda w: get(T, w)",
}


def define(source):
    namespace = {"__name__": "generated", "random": random, "np": np, "functools": functools}
    namespace |= {"Counter": Counter, "defaultdict": defaultdict}
    exec(source, namespace)
    return namespace["fn"]


@pytest.mark.parametrize("name", CARRYING)
def test_carried_state_gives_the_rows_of_a_plain_loop(name, tmp_path):
    function, reference = define(CARRYING[name]), define(CARRYING[name])
    expected = [reference(row["word"]) for row in ROWS + ROWS[:3]]
    oncemap.configure(executor="ray")
    for blocks, count in (([ROWS[:3], ROWS[3:]], 8), ([ROWS[:3], ROWS[3:], ROWS[:3]], 11)):
        with pytest.warns(UserWarning, match="from one row to the next") as caught:
            result = in_files(tmp_path / "data", *blocks).map(lambda row: {"v": function(row["word"])})
        assert result["v"] == expected[:count] and caught[0].filename == __file__


@pytest.mark.parametrize("name", HARMLESS)
def test_memos_stay_parallel_and_leave_the_key_alone(name, ds):
    function, reference = define(HARMLESS[name]), define(HARMLESS[name])
    with warnings.catch_warnings(action="error", category=UserWarning):
        results = [ds.map(lambda row: {"v": function(row["word"])}) for _ in range(2)]
    assert results[0]["v"] == [reference(row["word"]) for row in ROWS]
    assert results[1].stats()[-1].executor is None


def test_collecting_into_a_captured_list_is_pointed_out(ds):
    collected = []
    with pytest.warns(UserWarning, match="changes `collected`, but runs on a copy"):
        ds.map(lambda row: collected.append(row))
    assert collected == []


def test_a_file_read_once_by_a_memo_counts_for_every_block(ds, tmp_path):
    path = tmp_path / "suffix.txt"
    load = functools.cache(lambda: open(f"{tmp_path}/suffix.txt").read())  # noqa: SIM115
    for suffix, computed in (("!", 8), ("?", 8), ("!", 0)):
        path.write_text(suffix)
        result = ds.map(lambda row: {"v": row["word"] + load()})
        assert (result["v"], result.stats()[-1].rows_computed) == ([row["word"] + suffix for row in ROWS], computed)


def words_in(path):
    return ({"word": word} for word in open(f"{path}.txt").read().split())


@pytest.mark.parametrize("way", ["memo", "generator"])
def test_a_dataset_made_inside_the_function_counts_for_every_block(ds, tmp_path, way):
    name = f"{tmp_path}/suffix"
    memo = functools.cache(lambda: oncemap.load_dataset("text", data_files=f"{name}.txt")["train"][0]["text"])
    load = memo if way == "memo" else lambda: Dataset.from_generator(words_in, gen_kwargs={"path": name})[0]["word"]
    for suffix in "!?":
        (tmp_path / "suffix.txt").write_text(suffix)
        assert ds.map(lambda row: {"v": load() + row["word"][:0]})["v"] == [suffix] * len(ROWS)


def test_a_generator_in_an_imported_module_is_watched(tmp_path):
    (tmp_path / "data.py").write_text(
        "import oncemap, os\nds = oncemap.Dataset.from_generator(lambda: [{'v': os.environ['MODE']}])"
    )
    printed = [run_script("import data; print(data.ds[0]['v'])", tmp_path, MODE=mode).stdout for mode in "ab"]
    assert printed == ["a\n", "b\n"]


@pytest.mark.skipif(not os.access("/dev/shm", os.W_OK), reason="There is no such folder.")
def test_a_file_in_shared_memory_is_no_device(ds):
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        for text in "ab":
            Path(folder, "k").write_text(text)
            assert ds.map(lambda row: {"v": Path(folder, "k").read_text()})[0]["v"] == text


def test_a_file_read_for_one_row_counts_for_its_block_alone(ds, tmp_path, executor):
    for word in "abcd":
        (tmp_path / word).write_text(word)
    read = lambda row: {"v": (tmp_path / row["word"]).read_text()}  # noqa: E731
    ds.map(read)
    (tmp_path / "d").write_text("new")
    result = ds.map(read)
    assert (result[5]["v"], result.stats()[-1].rows_computed) == ("new", 3)
    assert f"file {tmp_path}/d changed" in result.explain()


def test_workers_see_the_drivers_variables_and_folder(ds, tmp_path, monkeypatch, executor):
    look = lambda row: {"v": [os.environ.get("MODE"), open("here.txt").read()]}  # noqa: E731, SIM115
    for mode in ("secret-a", "secret-b", None):
        monkeypatch.setenv("MODE", mode) if mode else monkeypatch.delenv("MODE")
        (tmp_path / str(mode)).mkdir()
        monkeypatch.chdir(tmp_path / str(mode))
        (tmp_path / str(mode) / "here.txt").write_text("same")
        result = ds.map(look)
        assert result[0]["v"] == [mode, "same"]
    assert "variable MODE changed" in result.explain()
    records = [path for path in (tmp_path / "cache").rglob("*") if path.is_file() and path.suffix != ".arrow"]
    assert not any(b"secret-" in path.read_bytes() for path in records)


@pytest.mark.parametrize("module", [random, np.random])
def test_global_randomness_follows_the_seed_and_not_the_executor(tmp_path, module):
    ds = in_files(tmp_path / "data", ROWS, ROWS)
    draw = module.random
    add_noise = lambda row: {"v": draw(), "w": row["word"]}  # noqa: E731
    runs = []
    for executor in ("inline", "ray"):
        oncemap.configure(executor=executor, cache=tmp_path / executor)
        module.seed(5)
        runs.append([ds.map(add_noise)["v"][:], ds.map(add_noise)["v"][:], draw()])
    assert runs[0] == runs[1] and len({*runs[0][0], *runs[0][1]}) == 32


def test_equal_blocks_do_not_share_fresh_ids(tmp_path):
    result = in_files(tmp_path / "data", ROWS, ROWS).map(lambda row: {"id": row["word"] + uuid.uuid4().hex})
    assert len(set(result["id"])) == 16


def test_workers_run_the_code_that_was_hashed(tmp_path, monkeypatch, executor):
    name = f"utils_{uuid.uuid4().hex}"
    source = (
        "def fn(row):\n  import {0}\n  return {{'v': [{1}, {0}.Box().get()]}}\nclass Box:\n  def get(self): return {1}"
    )
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    ds = Dataset.from_dict({"n": [1]})
    (tmp_path / f"{name}.py").write_text(source.format(name, 1))
    utils = importlib.import_module(name)
    # The workers now hold this version of the module.
    ds.map(lambda row: {"v": pkgutil.resolve_name(name).__name__})
    (tmp_path / f"{name}.py").write_text(source.format(name, 2))
    assert ds.map(utils.fn)[0]["v"] == [1, 1]
    assert ds.map(importlib.reload(utils).fn)[0]["v"] == [2, 2]


def test_a_worker_with_another_library_version_stores_nothing(tmp_path, monkeypatch):
    name = f"lib_{uuid.uuid4().hex}"
    for version in ("1.0", "2.0"):
        (tmp_path / version / f"{name}-{version}.dist-info").mkdir(parents=True)
        (tmp_path / version / f"{name}-{version}.dist-info" / "RECORD").write_text(f"{name}.py,,")
        (tmp_path / version / f"{name}.py").write_text(f"def get(): return {version}")
    with monkeypatch.context() as patch:
        patch.syspath_prepend(tmp_path / "2.0")
        library = importlib.import_module(name)
    monkeypatch.syspath_prepend(tmp_path / "1.0")
    oncemap.configure(executor="ray")
    with pytest.raises(RuntimeError, match=f"driver has {name} 2.0 but a worker has {name} 1.0"):
        Dataset.from_dict({"n": [1]}).map(lambda row: {"v": library.get()})
    assert not (tmp_path / "cache" / "v1" / "blocks").exists()


def test_running_a_copy_leaves_the_users_class_alone():
    class Adder:
        def __call__(self, row):
            return {"v": row["n"] + amount}

    amount = 1
    assert Dataset.from_dict({"n": [1]}).map(Adder())["v"] == [2]
    amount = 2
    assert Adder()({"n": 1}) == {"v": 3}


SEEDED_BY_THE_PROGRAM = {
    "in a constructor": "class F:\n  def __init__(s): random.seed(random.random())\n  def __call__(s, row): return {'v': random.random()}\nfn = F()",
    "optional": "def fn(row, seed=None):\n  if seed is not None: random.seed(seed)\n  return {'v': random.random()}",
    "after a draw": "def fn(row):\n  if row: return {'v': random.random()}\n  random.seed(1)",
    "of another generator": "def fn(row):\n  np.random.seed(1)\n  if not row: random.seed(1)\n  return {'v': random.random()}",
    "by a method": "class F:\n  seed = None\n  def reset(s): random.seed(1)\n  def __call__(s, row):\n    if s.seed: s.reset()\n    return {'v': random.random()}\nfn = F()",
}
SEEDED_BY_ITSELF = {
    "at once": "def fn(row):\n  random.seed(row['word'])\n  return {'v': random.random()}",
    "by a helper": "def fix(w): random.seed(w)\ndef fn(row):\n  fix(row['word'])\n  return {'v': random.random()}",
    "in a loop": "from random import seed as fix\ndef fn(row):\n  for w in row['word']: fix(w)\n  return {'v': random.random()}",
    "imported": "def fn(row):\n  from random import seed\n  seed(1)\n  return {'v': random.random()}",
    "two": "def fn(row):\n  random.seed(1)\n  np.random.seed(1)\n  return {'v': random.random() + np.random.rand()}",
    "in its call": "class F:\n  def __call__(s, row):\n    import random\n    random.seed(1)\n    return {'v': random.random()}\nfn = F()",
}


@pytest.mark.parametrize("name", SEEDED_BY_THE_PROGRAM | SEEDED_BY_ITSELF)
def test_the_programs_seed_counts_unless_each_call_sets_its_own(name, ds):
    results = []
    for seed in (1, 2, 1):
        random.seed(seed)
        results.append(ds.map(define((SEEDED_BY_THE_PROGRAM | SEEDED_BY_ITSELF)[name])))
    is_own = name in SEEDED_BY_ITSELF
    assert (results[0]["v"] == results[1]["v"]) == is_own and results[0]["v"] == results[2]["v"]
    assert [each.stats()[-1].rows_computed for each in results] == [8, 8 * (not is_own), 0]


def test_a_librarys_draws_leave_the_programs_generator_alone(tmp_path):
    pool, runs = pytest.importorskip("pandas").Series(range(10**4)), []
    ds = in_files(tmp_path / "data", ROWS, ROWS[::-1])
    for cache in ("a", "a", "b"):
        oncemap.configure(cache=tmp_path / cache)
        np.random.seed(1)
        runs.append((ds.map(lambda row: {"v": row["word"] + str(pool.sample().iloc[0])})["v"][:], np.random.random()))
    assert runs[0] == runs[1] == runs[2] and len({value[1:] for value in runs[0][0]}) > len(ROWS)


def in_a_pool(row):
    with ThreadPoolExecutor(1) as pool:
        return {"v": len(pool.submit(Path.read_bytes, Path(row["path"])).result())}


async def in_the_loops_pool(row):
    return {"v": len(await asyncio.to_thread(Path(row["path"]).read_bytes))}


@pytest.mark.parametrize(
    "read",
    [
        in_a_pool,
        in_the_loops_pool,
        lambda row: {"v": pq.read_table(columns=["n"], source=row["path"]).num_rows},
        lambda row: {"v": pq.read_table([row["path"]]).num_rows},
        lambda row: {"v": pyarrow.dataset.dataset(row["path"]).count_rows()},
    ],
)
def test_files_that_are_read_out_of_sight(read, tmp_path, executor):
    ds, values = Dataset.from_dict({"path": [f"{tmp_path}/table"]}), set()
    for count in (1, 50, 500):
        write_parquet(tmp_path / "table", {"n": range(count)})
        values.add(ds.map(read)[0]["v"])
    assert len(values) == 3


@pytest.mark.parametrize("way", ["polars", "polars, later", "polars, by class", "arrow", "subtree", "parquet"])
def test_the_files_behind_a_scan_count(way, tmp_path, calls):
    pl = pytest.importorskip("polars")
    (folder := tmp_path / "the table").mkdir()
    below = pyarrow.fs.SubTreeFileSystem(str(folder), pyarrow.fs.LocalFileSystem())

    def total():
        scan = {
            "polars": lambda: pl.scan_parquet(f"{folder}/*.parquet").filter(pl.col("n") > 0).collect,
            "polars, later": lambda: lambda: pl.read_parquet(f"{folder}/*.parquet"),
            "polars, by class": lambda: lambda: pl.read_parquet(f"file://{folder}/[ab].parquet"),
            "arrow": lambda: pyarrow.dataset.dataset(folder).to_table,
            "subtree": lambda: pyarrow.dataset.dataset("", filesystem=below).to_table,
            "parquet": lambda: pq.ParquetDataset(folder).read,
        }[way]()
        return Dataset.from_dict({"n": [0]}).map(lambda row: calls.note() or {"v": int(np.sum(scan()["n"].to_numpy()))})

    for name, value, expected in [("a", 1, 1), ("b", 2, 3), ("b", 5, 6)]:
        write_parquet(folder / f"{name}.parquet", {"n": [value]})
        assert (total()[0]["v"], total()[0]["v"], calls.take()) == (expected, expected, 1)


def test_functions_in_two_threads_both_look_at_files(tmp_path):
    path, stat = f"{tmp_path}/flag", os.stat

    def inner(folder):
        return Dataset.from_dict({"n": [0]}).map(lambda row: {"v": os.path.exists(f"{folder}/flag")})[0]["v"]

    def outer(row):
        with ThreadPoolExecutor(1) as pool:
            return {"v": [pool.submit(inner, row["folder"]).result(), os.path.exists(f"{row['folder']}/flag")]}

    ds = Dataset.from_dict({"folder": [str(tmp_path)]})
    assert ds.map(outer)[0]["v"] == [False, False]
    Path(path).touch()
    assert ds.map(outer)[0]["v"] == [True, True] and os.stat is stat


def test_a_packages_data_counts(tmp_path, executor):
    script = """
    import importlib.resources, oncemap, pkgutil, words
    readers = [
        lambda row: {"v": pkgutil.get_data("words", "list")},
        lambda row: {"v": (importlib.resources.files("words") / "list").read_bytes()},
        lambda row: {"v": (importlib.resources.files(words) / "list").read_bytes()},
    ]
    print(*(oncemap.Dataset.from_dict({"n": [1]}).map(read)[0]["v"].decode() for read in readers))
    """
    for checkout, text in [("main", "a"), ("main", "b"), ("branch", "c")][: 3 if executor == "inline" else 1]:
        (package := tmp_path / checkout / "words").mkdir(parents=True, exist_ok=True)
        (package / "__init__.py").touch()
        (package / "list").write_text(text)
        assert run_script(script, package.parent).stdout.split() == [text] * 3


def test_a_client_from_a_cached_getter_is_made_anew(ds):
    class Client(sqlite3.Connection):
        def answer(self):
            return self.execute("select 1").fetchone()[0]

    get_client = functools.cache(lambda: Client(":memory:"))
    assert get_client().answer() == ds.map(lambda row: {"v": get_client().answer()})[0]["v"]


def test_settings_from_a_cached_getter_are_the_programs(ds, executor):
    get_settings = functools.cache(lambda: SimpleNamespace(repeat={"times": 1}))
    for times in (2, 3):
        get_settings().repeat["times"] = times
        assert ds.map(lambda row: {"v": row["word"] * get_settings().repeat["times"]})[0]["v"] == "a" * times


@pytest.mark.filterwarnings("ignore:.*from one row to the next")
@pytest.mark.parametrize("name", ["vocabulary", "passed on"])
def test_state_is_carried_from_split_to_split(name, calls):
    def run(*texts):
        function, reference = define(CARRYING[name]), define(CARRYING[name])
        splits = DatasetDict({str(at): Dataset.from_dict({"word": list(text)}) for at, text in enumerate(texts)})
        mapped = splits.map(lambda row: calls.note() or {"v": function(row["word"])})
        found = [[row["v"] for row in split] for split in mapped.values()]
        assert found == [list(map(reference, text)) for text in texts]
        return calls.take()

    # State that only shows at run time costs a first call for each split.
    assert 7 <= run("ab", "", "bc", "cad") <= 7 + 3 * (name == "passed on")
    assert run("ab", "", "bc", "cad") == 0
    assert run("ab", "", "bc", "e") >= 5 and run("ba", "", "bc") >= 4


@pytest.mark.filterwarnings("ignore:.*from one row to the next")
def test_a_later_split_follows_what_earlier_ones_read_and_kept(tmp_path):
    def run():
        seen = set()

        def is_new(kept, text, is_training):
            was_seen = text in kept
            kept.update([text] * is_training)
            return not was_seen

        splits = DatasetDict({name: Dataset.from_dict({"name": [name]}) for name in ("train", "test")})
        splits = splits.with_transform(dict)
        return len(
            splits.filter(lambda r: is_new(seen, (tmp_path / r["name"]).read_text(), r["name"] == "train"))["test"]
        )

    (tmp_path / "test").write_text("a")
    for text, kept in (("a", 0), ("a", 0), ("b", 1)):
        (tmp_path / "train").write_text(text)
        assert run() == kept


def test_hashes_of_text_are_those_of_this_process(tmp_path):
    script = """
    import oncemap
    ds = oncemap.Dataset.from_dict({"word": ["a"]})
    hashed = ds.map(lambda row: {"v": hash(row["word"])})
    numbers = ds.map(lambda row: {"v": hash(len(row["word"]))}, stateful=False)
    print(hashed[0]["v"] == hash("a"), *(each.stats()[-1].rows_computed for each in (hashed, numbers)))
    """
    runs = [run_script(script, tmp_path, PYTHONHASHSEED=seed) for seed in "121"]
    assert [run.stdout for run in runs] == ["True 1 1\n", "True 1 0\n", "True 0 0\n"]
    assert runs[0].stderr.count("uses `hash`, which for text differs in each process") == 1


def test_what_a_data_module_sets_up_is_no_carried_state(ds):
    class Module:
        def setup(self, ds):
            for _ in range(2):
                self.ds = ds.map(self.convert)
                self.columns = list(self.ds.column_names)
            return self.columns

        def convert(self, row):
            return {"size": len(row["word"])}

        def number(self, row):
            self.count = getattr(self, "count", 0) + len(pa.array([1]).filter([True]))
            return {"v": self.count}

        __call__ = number

    class Plain:
        setup, convert = Module.setup, Module.convert

    with warnings.catch_warnings(action="error", category=UserWarning):
        assert Plain().setup(ds) == ["word", "size"]
    for function in (Module().number, Module()):
        with pytest.warns(UserWarning, match="carries `count`"):
            assert ds.map(function)["v"] == list(range(1, 9))


def test_a_function_may_change_its_own_folder_and_variables(ds, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("FOR_A", "set")

    def look(row):
        with contextlib.chdir("data"), mock.patch.dict(os.environ, clear=True):
            return {"v": (os.path.exists("data"), "FOR_" + "a".upper() in os.environ)}

    assert ds.map(look)[0]["v"] == [False, False]
