"""Runs each edit in two fresh processes with different hash seeds. A plain loop is the oracle."""

import json
import re
import runpy
import shutil
import textwrap
from pathlib import Path

import pytest

from support import run_script

TABLES = runpy.run_path(str(Path(__file__).with_name("edits.py")))

HARNESS = """
def main():
    import json, os, oncemap
    rows = [{"n": 0, "text": "a cab"}, {"n": 1, "text": "b"}]
    options = globals().get("options", {})
    counter = os.environ["CALLS"] + "-file"
    def counted(row, **keywords):
        open(counter + "s", "a").write(".")
        return fn(row, **keywords)
    result = oncemap.Dataset.from_list(rows).map(counted, **options).to_list()
    if not globals().get("is_random"):
        assert result == [row | fn(dict(row), **options.get("fn_kwargs", {})) for row in rows], result
    print(json.dumps(result))
main()
"""


def run(program, side, tmp_path):
    """The rows, and the number of calls."""
    source = re.sub("«(.*?)¦(.*?)»", lambda match: match[1 + side], program, flags=re.DOTALL)
    job, *others = re.split(r"^#: (.*)\n?", textwrap.dedent(source), flags=re.MULTILINE)
    files = dict(zip(others[::2], others[1::2], strict=True))
    script = "job.py" if job.strip() else others[0]
    folder = tmp_path / "project"
    shutil.rmtree(folder, ignore_errors=True)
    for name in [script, *files]:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(files.get(name, ""))
    variables = {
        "PYTHONHASHSEED": str(side + 1),
        "CALLS": f"{tmp_path}/call",
        "PYTHONPATH": str(Path(__file__).parents[1]),
    }
    done = run_script(files.get(script, job) + HARNESS, folder, script, **variables)
    counter = tmp_path / "call-files"
    calls = len(counter.read_text()) if counter.exists() else 0
    counter.unlink(missing_ok=True)
    return json.loads(done.stdout.splitlines()[-1]), calls


@pytest.mark.parametrize("name", TABLES["CHANGES"])
def test_an_edit_that_changes_rows_is_seen(name, tmp_path):
    (before, _), (after, calls) = (run(TABLES["CHANGES"][name], side, tmp_path) for side in (0, 1))
    assert before != after and calls == 2


@pytest.mark.parametrize("name", TABLES["NO_CHANGES"])
def test_an_edit_that_changes_nothing_costs_nothing(name, tmp_path):
    (before, first_calls), (after, calls) = (run(TABLES["NO_CHANGES"][name], side, tmp_path) for side in (0, 1))
    assert (before, first_calls, calls) == (after, 2, 0)
