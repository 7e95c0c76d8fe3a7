"""Edits of code and data, runs and damage to the cache, in any order, against a plain loop."""

import shutil
import tempfile
from pathlib import Path

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, precondition, rule

import oncemap
from support import write_jsonl, write_parquet

SOURCE = """
K = {k}
def helper(n): return n {operator} K
def first(row): return {{"a": helper(row["n"]), "b": row["text"] * {repeat}}}
def keep(row): return row["a"] % {modulus}
def last(row, at): return {{"c": row["b"] + open(SUFFIX).read(), "at": {index}}}
"""
CODE = {"k": [1, 2], "operator": ["+", "*"], "repeat": [1, 2], "modulus": [2, 3], "index": ["at", "0"]}
rows = st.lists(st.fixed_dictionaries({"n": st.integers(0, 5), "text": st.sampled_from("xy")}), min_size=1, max_size=4)


class Project(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.folder = Path(tempfile.mkdtemp())
        self.code = {name: options[0] for name, options in CODE.items()}
        self.files, self.live = {}, None
        self.write("m", [{"n": 1, "text": "x"}])
        self.edit_suffix("!")

    def teardown(self):
        shutil.rmtree(self.folder)

    @rule(data=st.data(), name=st.sampled_from(list(CODE)))
    def edit_code(self, data, name):
        self.code[name] = data.draw(st.sampled_from(CODE[name]))

    @rule(text=st.sampled_from("!?"))
    def edit_suffix(self, text):
        self.live = None
        (self.folder / "suffix.txt").write_text(text)

    @rule(name=st.sampled_from("amz"), content=rows)
    def write(self, name, content):
        self.files[name], self.live = content, None
        write_jsonl(self.folder / f"{name}.json", content)
        write_parquet(self.folder / f"{name}.parquet", {key: [row[key] for row in content] for key in content[0]})

    @precondition(lambda self: len(self.files) > 1)
    @rule(data=st.data())
    def remove(self, data):
        name, self.live = data.draw(st.sampled_from(sorted(self.files))), None
        del self.files[name]
        for path in self.folder.glob(f"{name}.*"):
            path.unlink()

    @rule(
        shelf=st.sampled_from(["objects", "blocks", "steps", "sources", ""]), step=st.integers(1, 3), cut=st.booleans()
    )
    def damage(self, shelf, step, cut):
        for path in sorted(path for path in (self.folder / "cache/v1" / shelf).rglob("*") if path.is_file())[::step]:
            content = path.read_bytes()
            path.unlink()
            if cut:
                path.write_bytes(content[:-3])

    @rule(kind=st.sampled_from(["json", "parquet"]), reads_now=st.booleans())
    def run(self, kind, reads_now):
        code = {"__name__": "project", "SUFFIX": str(self.folder / "suffix.txt")}
        exec(SOURCE.format(**self.code), code)
        mapped = [row | code["first"](row) for name in sorted(self.files) for row in self.files[name]]
        expected = [row | code["last"](row, at) for at, row in enumerate(filter(code["keep"], mapped))]
        ds = oncemap.load_dataset(kind, data_files=self.folder / f"*.{kind}", cache_dir=self.folder / "cache")["train"]
        self.live = ds.map(code["first"]).filter(code["keep"]).map(code["last"], with_indices=True), expected
        if reads_now:
            self.read()

    @precondition(lambda self: self.live)
    @rule()
    def read(self):
        assert self.live[0].to_list() == self.live[1]


TestProject = Project.TestCase
TestProject.settings = settings(max_examples=30, stateful_step_count=30)
