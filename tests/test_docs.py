"""Runs each page's Python examples in order, in one namespace, beside the files that they name."""

import gzip
import re
import runpy
import sys
import types
from contextlib import suppress
from pathlib import Path

import pytest

from hub import Hub, serving
from oncemap import Dataset
from support import ROOT, make_tokenizer, write_jsonl

ROWS = [{"text": "the film was good", "language": "en"}, {"text": "a bad plot", "language": "fr"}] * 5
# By page, some words of each block that is not run.
LEFT_OUT = {"docs/operations.md": ["num_gpus=0.25"]}


def examples_in(page):
    """Each is preceded by empty lines, so that a traceback names the page's own."""
    text = (ROOT / page).read_text(encoding="utf-8")
    blocks = re.finditer(r"^```python\n(.*?)^```", text, re.MULTILINE | re.DOTALL)
    return ["\n" * text.count("\n", 0, block.start(1)) + block[1] for block in blocks]


PAGES = ["README.md", *sorted(path.relative_to(ROOT).as_posix() for path in ROOT.glob("docs/*.md"))]


@pytest.fixture
def files(tmp_path, monkeypatch):
    from PIL import Image

    (folder := tmp_path / "work").mkdir()
    monkeypatch.chdir(folder)
    for name in ("held-out", "photos"):
        Path(name).mkdir()
    for name in ("a.jsonl", "held-out/a.jsonl"):
        write_jsonl(name, ROWS)
    for name in ("reviews.jsonl.gz", "b.jsonl.gz"):
        Path(name).write_bytes(gzip.compress(Path("a.jsonl").read_bytes()))
    Path("b.json").write_text('[{"text": "a film", "language": "en"}]')
    Path("export.csv").write_text("text,language\ngood,en\ntoo,many,cells\n")
    Path("review.txt").write_text("a good film")
    Image.new("RGB", (2, 2)).save("photos/a.png")


@pytest.fixture
def corpus(s3):
    with suppress(FileExistsError):
        s3.mkdir("corpus")
    ds = Dataset.from_list(ROWS)
    ds.to_parquet("s3://corpus/reviews/a.parquet")
    ds.to_csv("s3://corpus/reviews/a.csv.gz")
    ds.save_to_disk("s3://corpus/saved")


@pytest.fixture
def imdb(files, monkeypatch):
    from huggingface_hub import constants

    hub = Hub()
    hub.push("stanfordnlp/imdb", {"train.jsonl": Path("a.jsonl").read_bytes()})
    with serving(hub.handler()) as endpoint:
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", endpoint + template[template.index("/{") :])
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setenv("HF_TOKEN", "hf_of_nobody")
        yield


@pytest.fixture
def tokenizer(monkeypatch):
    monkeypatch.setattr("transformers.AutoTokenizer.from_pretrained", lambda name: make_tokenizer())


NEEDS = {"s3://corpus": "corpus", "stanfordnlp/imdb": "imdb", "AutoTokenizer": "tokenizer"}


@pytest.mark.filterwarnings("ignore:.*skipped")
@pytest.mark.parametrize("page", list(filter(examples_in, PAGES)))
def test_the_examples_run(page, files, request, monkeypatch):
    examples, left_out = examples_in(page), LEFT_OUT.get(page, [])
    chosen = [example for example in examples if not any(words in example for words in left_out)]
    assert len(chosen) == len(examples) - len(left_out)
    for words, fixture in NEEDS.items():
        if any(words in example for example in chosen):
            request.getfixturevalue(fixture)
    monkeypatch.setitem(sys.modules, "example", module := types.ModuleType("example"))
    for example in chosen:
        exec(compile(example, ROOT / page, "exec"), vars(module))


def test_the_api_reference_is_current():
    tool = runpy.run_path(str(ROOT / "tools/api_reference.py"))
    assert tool["PAGE"].read_text(encoding="utf-8") == tool["page"](), "Run `make docs`."
