import json
import os
import subprocess
import sys
import time
from html.parser import HTMLParser

import psutil
import pytest
from click.testing import CliRunner

import oncemap
from oncemap.deploy.cli import main
from oncemap.deploy.local.state import BUCKET, LocalCluster, state_folder
from support import free_port, in_files, run_script, small_pages

from .command_line import PROGRAM

MARKUP = "<script>alert(1)</script>"
JOB = f"""
import os, sys, oncemap
def noise(row, size):
    return {{"noise": os.urandom(size), {MARKUP!r}: {MARKUP!r}}}
noise.__name__ = "noise<img src=x>"
ds = oncemap.load_dataset("csv", data_files="data.csv", split="train")
for size in map(int, os.environ["SIZES"].split()):
    result = ds.map(noise, fn_kwargs={{"size": size}}).filter(lambda row: row["n"] > 1)
    print(result.stats()[1].rows_computed, len(result[0]["noise"]), flush=True)
if "WAIT" in os.environ:
    sys.stdin.read()
"""


def command(*words, exit_code=0):
    result = CliRunner().invoke(main, [*map(str, words), "--json"], catch_exceptions=False)
    assert result.exit_code == exit_code, result.output
    return json.loads(result.stdout)


def text_of(*words):
    return CliRunner().invoke(main, list(words), catch_exceptions=False).output


@pytest.fixture
def job(tmp_path):
    (tmp_path / "data.csv").write_text("n\n1\n2\n")

    def run(*sizes):
        printed = run_script(JOB, tmp_path, SIZES=" ".join(map(str, sizes))).stdout
        assert printed.split()[1::2] == list(map(str, sizes))
        return [int(count) for count in printed.split()[::2]]

    return run


def test_ten_experiments_are_listed_and_pruned(tmp_path, job, cache):
    job(*range(100_000, 100_010))
    time.sleep(1.1 * cache.startswith("s3"))  # moto's times are whole seconds.
    job(100_000)
    steps = [step for step in command("cache", "ls") if step["step"].startswith("map")]
    assert len(steps) == 10 and all(step["rows"] == 2 and 200_000 < step["own_bytes"] < 201_000 for step in steps)
    assert not any(step["in_use"] for step in steps) and "ago" in text_of("cache", "ls")
    before = command("cache", "du")["bytes"]
    assert command("cache", "prune", "--older-than", "1h")["files"] == 0
    planned = command("cache", "prune", "--max-size", "500KB", "--dry-run")
    assert command("cache", "du")["bytes"] == before > 2_000_000
    assert command("cache", "prune", "--max-size", "500KB") == planned | {"dry_run": False}
    assert 400_000 < command("cache", "du")["bytes"] == planned["bytes_left"] <= 500_000
    assert job(100_000, 100_009, 100_001) == [0, 0, 2]


def test_pruning_spares_running_jobs_and_foreign_files(tmp_path, job):
    job(10, 20)
    root = tmp_path / "cache"
    (tmp_path / "elsewhere").mkdir()
    name = "ab" * 20
    foreign = [root / "notes.txt", root / "v1/objects/mine.arrow", tmp_path / f"elsewhere/{name}.arrow"]
    for path in foreign:
        path.write_text("mine")
    if not (root / "v1/objects/ab").exists():
        (root / "v1/objects/ab").symlink_to(tmp_path / "elsewhere")
    variables = os.environ | {"SIZES": "20", "WAIT": "1"}
    with subprocess.Popen(
        [sys.executable, "job.py"], cwd=tmp_path, env=variables, stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as running:
        running.stdout.readline()
        command("cache", "prune", "--max-size", "0")
        assert [step["in_use"] for step in command("cache", "ls")] == [True] * 3
        assert job(20) == [0]
    command("cache", "prune", "--older-than", "0s")
    assert command("cache", "du")["files"] == 0 and all(path.exists() for path in foreign)
    assert "no oncemap cache" in command("cache", "prune", "--cache", tmp_path, "--max-size", "0", exit_code=1)["error"]
    assert "Write it like" in text_of("cache", "prune", "--older-than", "30")


def test_verify_and_explain(tmp_path, job):
    job(10)
    job(10, 20)
    outcomes = [(row["step"][:9], row["outcome"]) for row in command("cache", "explain")]
    assert outcomes[:2] == [("load(csv)", "reused"), ("map(noise", "reused")]
    assert ("map(noise", "recomputed, size: 10 → 20") in outcomes
    assert [row["outcome"] for row in command("cache", "explain", "csv")] == ["computed, first run", "reused"]
    assert command("cache", "verify")["damaged"] == []
    victims = [next((tmp_path / "cache/v1").glob(f"{kind}/*/*")) for kind in ("blocks", "objects")]
    for victim in victims:
        victim.write_bytes(victim.read_bytes()[:-1])
    assert sorted(command("cache", "verify", exit_code=1)["damaged"]) == list(map(str, victims))
    command("cache", "verify", "--repair")
    assert command("cache", "verify")["damaged"] == []
    job(10, 20)


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.text, self.attributes = [], "", set()
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes.update(name for name, _ in attributes)

    def handle_data(self, data):
        self.text += data


def test_the_report_shows_the_run_and_stays_text(tmp_path, job):
    job(10)
    job(10, 20)
    command("report", "-o", tmp_path / "report.html")
    page = Page((tmp_path / "report.html").read_text())
    assert not {"script", "img", "link"} & set(page.tags) and not {"src", "href"} & page.attributes
    assert page.tags.count("rect") == 5 and page.tags.count("path") == 4 and "i" in page.tags
    for shown in (f"'{MARKUP}'", "noise<img src=x>", "recomputed, size: 10 → 20", "4 of 5 steps were reused"):
        assert shown in page.text
    assert "No run 'other.py'" in command("report", "other.py", exit_code=1)["error"]


def test_the_report_has_samples_of_a_step_in_pages(tmp_path):
    with small_pages():
        in_files(tmp_path / "in", *([{"n": n}] for n in range(5))).map(lambda row: {"said": f"number {row['n']}"})
    command("report", "-o", tmp_path / "report.html")
    assert "number 0" in Page((tmp_path / "report.html").read_text()).text


def test_a_run_whose_process_id_is_another_programs_by_now_holds_nothing(monkeypatch):
    oncemap.Dataset.from_dict({"n": [1]}).map(lambda row: {"m": 2})
    assert [step["in_use"] for step in command("cache", "ls")] == [True]
    monkeypatch.setattr(psutil.Process, "create_time", lambda process: time.time() + 3600)
    assert [step["in_use"] for step in command("cache", "ls")] == [False]


def test_the_notebook_view_stays_text():
    ds = oncemap.Dataset.from_dict({MARKUP: [MARKUP] * 9}).map(lambda row: {"n": 1})
    page = Page(oncemap.DatasetDict({MARKUP: ds})._repr_html_())
    assert "script" not in page.tags and page.tags.count("tr") == 6 and page.text.count(MARKUP) == 7
    assert "9 rows" in page.text and "computed" in page.text and ds.lazy()._repr_html_() is None


def test_another_servers_bucket_is_not_taken_for_the_local_clusters(s3, tmp_path, monkeypatch):
    ports = dict.fromkeys(["ray_port", "jobs_port", "s3_port"], free_port())
    secrets = {"token": "a-token-of-this-test", "secret_key": "a-key-of-this-test"}
    local = LocalCluster(
        id="0", folder=str(state_folder()), num_nodes=1, cpus_per_node=1, minio=None, **ports, **secrets
    )
    state_folder().parent.mkdir(parents=True)
    local.save()
    s3.makedirs(BUCKET, exist_ok=True)
    monkeypatch.setenv("ONCEMAP_CACHE", local.cache_url)
    run_script("import oncemap; oncemap.Dataset.from_dict({'n': [1]}).map(lambda row: {'m': 2})", tmp_path)
    pruned = subprocess.run([PROGRAM, "cache", "prune", "--max-size", "0", "--json"], capture_output=True, check=True)
    assert len(json.loads(pruned.stdout)["steps"]) == 1 and not s3.find(f"{local.cache_url}/v1/objects")


def test_a_cache_of_an_unknown_kind_is_an_error_in_json():
    done = CliRunner().invoke(main, ["cache", "ls", "--cache", "unheard://x", "--json"])
    assert done.exit_code == 1 and "unheard" in json.loads(done.stdout)["error"]
