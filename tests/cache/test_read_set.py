from functools import partial

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from oncemap.steps.read_set import row_use

NAME = "a"


def helper(row):
    return row["b"]


def set_and_return(row):
    row["new"] = row["a"]
    row["b"] += 1
    return row


class Reader:
    def __init__(self):
        self.column = "c"

    def __call__(self, row):
        return row[self.column]


@pytest.mark.parametrize(
    ("function", "columns"),
    [
        (lambda row: row["a"], "a"),
        (lambda row: (row.get("a"), row.get("b", []), row.pop("c", None)), "abc"),
        (lambda row: row[NAME], "a"),
        (lambda row: "b" in row, "b"),
        (lambda row: [row["a"][at] for at in row["b"]], "ab"),
        (lambda row: helper(row), "b"),
        (lambda row, key="c": row[key], "c"),
        (partial(lambda key, row: row[key], "b"), "b"),
        (partial(lambda row, key: row[key], key="b"), "b"),
        (Reader(), "c"),
        (set_and_return, "ab"),
        (lambda row: 1, ""),
    ],
)
def test_plain_reads_are_found(function, columns):
    assert row_use(function).columns == set(columns)


class Recording(dict):
    def __init__(self, reads, flag):
        super().__init__(a=flag, b="c", c="d", d="a", ab="b", e="e")
        self.reads = reads


def record(method, is_keyed):
    def recorded(self, *args):
        self.reads.update(args[:1] if is_keyed else dict.keys(self))
        return getattr(dict, method)(self, *args)

    setattr(Recording, method, recorded)


for method in ("__getitem__", "get", "pop", "__contains__", "setdefault", "__delitem__"):
    record(method, True)
for method in ("__iter__", "keys", "values", "items", "copy", "__len__", "__repr__", "__eq__", "__or__"):
    record(method, False)

ROWS = ["row"] * 12 + ["alias", "(row if x else alias)", "(other or row)", "same(row)", "(lambda: row)()", "[row][0]"]
KEYS = ["'a'", "'b'", "'e'", "NAME", "key", "default", "box.name", "'a' + suffix", "('b' if x else 'c')", "(x or 'd')"]
EXPRESSIONS = [
    *["{row}[{key}]", "{row}.get({key})", "{row}.get({key}, {key})", "{row}.pop({key}, None)", "({key} in {row})"] * 3,
    "{row}[{row}[{key}]]",
    "[{row}[{key}] for key in 'de']",
    "[{row}[{key}] for row in [alias]]",
    "(lambda key: {row}[key])({key})",
    "(lambda row: row[{key}])({row})",
    "reads_b({row})",
    "(reads_b if x else reads_all)({row})",
    "second(reads_b, {row})",
    "len({row})",
    "{{**{row}}}",
    "f'{{{row}}}'",
    "locals()['row'][{key}]",
    "eval('row')[{key}]",
    "{row}.setdefault({key}, 1)",
]
STATEMENTS = [
    *["x = {expression}"] * 6,
    "{row}[{key}] = {expression}",
    "{row}[{key}] += 'x'",
    "del {row}[{key}]",
    "alias = {row}",
    "key = {key}",
    "default = {key}",
    "box.name = {key}",
    "globals()['NAME'] = {key}",
    "rename({key})",
    "if {expression}: return {row}",
    "for name in {row}: pass",
]
PRELUDE = """
import types
NAME, suffix, other, box = 'c', 'b', None, types.SimpleNamespace(name='d')
same = lambda row: row
second = lambda first, row: row['e']
reads_b = lambda row: row['b']
reads_all = lambda row: list(row)
def rename(name):
  global NAME
  NAME = name
def fn(row, default='b'):
  x, key, alias = flags.pop(), 'd', {}
"""


@st.composite
def statements(draw):
    class Slots(dict):
        def __missing__(self, slot):
            return draw(st.sampled_from({"row": ROWS, "key": KEYS, "expression": EXPRESSIONS}[slot])).format_map(self)

    return draw(st.sampled_from(STATEMENTS)).format_map(Slots())


@settings(max_examples=1200)
@given(st.lists(statements(), min_size=1, max_size=3))
def test_no_column_that_is_read_is_left_out(lines):
    from oncemap.cache.fingerprint import examine
    from oncemap.cache.fingerprint.hidden_state import find_hidden_state

    namespace = {"__name__": "generated", "flags": ["", "e", ""]}
    exec(PRELUDE + "".join(f"  try:\n    {line}\n  except Exception: pass\n" for line in lines), namespace)
    function, reads = namespace["fn"], set()
    claimed = row_use(function, unstable=find_hidden_state(examine(function)).changed).columns
    for flag in ("", "e", ""):
        function(Recording(reads, flag))
    assert claimed is None or reads <= claimed
