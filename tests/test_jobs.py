"""The examples that are whole jobs, at a small size and in this process."""

import json
import runpy
import sys

import pytest

from oncemap import load_dataset
from support import ROOT, write_jsonl

pytestmark = pytest.mark.filterwarnings("ignore:.* skipped [0-9]+ .*ds.errors")

WORDS = ["the", "film", "was", "good", "bad", "plot", "café", "&"]


@pytest.fixture
def run(monkeypatch):
    """Runs an example as a script, and gives its globals."""

    def run(name, *arguments):
        script = str(ROOT / "examples" / name)
        monkeypatch.setattr(sys, "argv", [script, *map(str, arguments)])
        return runpy.run_path(script, run_name="__main__")

    return run


def computed(ds):
    return [step.rows_computed for step in ds.stats()]


def rows_in(kind, output):
    return load_dataset(kind, data_files=str(output), split="train").to_list()


def word_tokenizer(words):
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    vocabulary = {word: number for number, word in enumerate(["<pad>", "<unk>", "<eos>", *words])}
    tokenizer = Tokenizer(models.WordLevel(vocabulary, unk_token="<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, pad_token="<pad>", unk_token="<unk>", eos_token="<eos>")


def test_a_language_corpus(run, bucket, tmp_path):
    tokenizer, source, output = word_tokenizer(WORDS), tmp_path / "texts", f"{bucket}/packed"
    tokenizer.save_pretrained(tmp_path / "tokenizer")
    source.mkdir()
    texts = ["the film was good", "bad", None, "1 2 3 4", "the  cafe\u0301 &amp; the plot", " the film  was good\n\n"]
    write_jsonl(source / "a.jsonl", [{"text": text} for text in texts])

    def job(*more):
        options = ["--tokenizer", tmp_path / "tokenizer", "--min-words", 3, "--length", 4, *more]
        return computed(run("language_corpus.py", source, output, *options)["packed"])

    def written():
        return [tokenizer.decode(row["input_ids"]) for row in rows_in("parquet", output)]

    first = ["the film was good", "<eos> the café &", "the plot <eos> <pad>"]
    # The steps are load, clean, filter, deduplicate, tokenize and pack.
    assert (job(), written()) == ([6, 6, 6, 3, 2, 2], first)
    assert (job(), written()) == ([0, 0, 0, 0, 0, 0], first)

    write_jsonl(source / "b.jsonl", [{"text": "the film was good"}, {"text": "plot was bad"}])
    assert (job(), written()) == ([2, 2, 2, 2, 1, 1], [*first, "plot was bad <eos>"])

    assert job("--length", 11) == [0, 0, 0, 0, 0, 3]
    longer = written()
    assert longer[0] == "the film was good <eos> the café & the plot <eos>"

    with pytest.raises(SystemExit, match="No document"):
        job("--min-words", 100)
    assert written() == longer


def save_tiny_captioner(folder):
    import torch
    from transformers import (
        Idefics3Config,
        Idefics3ForConditionalGeneration,
        Idefics3ImageProcessorPil,
        Idefics3Processor,
    )

    processor = Idefics3Processor(
        Idefics3ImageProcessorPil(size={"longest_edge": 16}, max_image_size={"longest_edge": 16}),
        word_tokenizer([*WORDS, *(f"word{number}" for number in range(50))]),
        image_seq_len=1,
        chat_template="{{ messages[0].content[1].text }} <image>",
    )
    # Large weights make the words depend on the image.
    small = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    small["initializer_range"] = 1.0
    config = Idefics3Config(
        vision_config=small | {"image_size": 16, "patch_size": 8},
        text_config=small | {"model_type": "llama", "vocab_size": len(processor.tokenizer), "pad_token_id": 0},
        image_token_id=processor.image_token_id,
        pad_token_id=0,
    )
    with torch.random.fork_rng():
        torch.manual_seed(0)
        Idefics3ForConditionalGeneration(config).save_pretrained(folder)
    processor.save_pretrained(folder)


def test_captioning_images(run, tmp_path, monkeypatch, capsys, calls):
    pytest.importorskip("torch")
    from PIL import Image
    from transformers import AutoModelForImageTextToText

    model, source, output = tmp_path / "model", tmp_path / "photos", tmp_path / "captions"
    save_tiny_captioner(model)
    source.mkdir()
    Image.new("RGB", (24, 16), "red").save(source / "red.png")
    Image.new("L", (16, 24), "black").save(source / "test_shot.jpg")
    (source / "cut.png").write_bytes((source / "red.png").read_bytes()[:50])

    load = AutoModelForImageTextToText.from_pretrained
    monkeypatch.setattr(AutoModelForImageTextToText, "from_pretrained", lambda *a, **k: calls.note() or load(*a, **k))

    def job():
        return run("caption_images.py", source, output, "--model", model, "--prompt", "the film", "--max-tokens", 4)

    # The steps are the filter, which tries the broken image in each run, the captions and the paths.
    first = job()
    assert (computed(first["captions"]), calls.take()) == ([3, 2, 2], 1)
    assert f"Left out {source / 'cut.png'}: " in capsys.readouterr().out
    before = rows_in("json", output)

    assert (computed(job()["captions"]), calls.take()) == ([1, 0, 0], 0)
    assert f"Left out {source / 'cut.png'}: " in capsys.readouterr().out
    assert rows_in("json", output) == before

    Image.new("RGBA", (16, 16), "blue").save(source / "blue.png")
    assert (computed(job()["captions"])[1], calls.take()) == (1, 1)

    captioner = first["Captioner"](str(model), "the film", 4)
    expected = []
    for name in ("blue.png", "red.png", "test_shot.jpg"):
        with Image.open(source / name) as image:
            expected.append({"path": str(source / name)} | captioner({"image": image}))
    assert len({row["caption"] for row in expected}) == 3
    assert (before, rows_in("json", output)) == (expected[1:], expected)


def test_a_nightly_job(run, s3, bucket, capsys):
    source, output = f"{bucket}/events", f"{bucket}/purchases"

    def event(name, time, amount):
        return json.dumps({"id": name, "time": time, "amount": amount})

    def arrive(day, *lines):
        s3.pipe(f"{source}/{day}/web.jsonl", "\n".join(lines).encode() + b"\n")

    def night():
        return computed(run("nightly.py", source, output)["purchases"]), capsys.readouterr().out

    def written():
        return sorted((row["event"], row["day"], row["cents"]) for row in rows_in("parquet", output))

    arrive(
        "2026-03-01",
        event("e1", "2026-03-01T09:00:00Z", 12.5),
        '{"id": "e2", "ti',
        event("e3", "2026-03-01T23:30:00-05:00", 3),
        event("e4", "2026-03-01T10:00:00", 1),
        event("e5", "2026-03-01T11:00:00Z", None),
    )
    first = [("e1", "2026-03-01", 1250), ("e3", "2026-03-02", 300)]
    # The steps are load, parse and filter.
    for work in ([4, 4, 4], [0, 0, 0]):
        rows, report = night()
        assert (rows, written()) == (work, first)
        assert f"Left out {source}/2026-03-01/web.jsonl, line 2: " in report
        assert "Left out event e4: the time has no zone\nLeft out event e5: the amount is not a number\n" in report
        assert report.endswith("has 2 purchases, with 3 left out.\n")

    arrive("2026-03-02", event("e6", "2026-03-02T08:00:00Z", 0.07), event("e7", "yesterday", 2))
    rows, report = night()
    assert (rows, written()) == ([2, 2, 2], [*first, ("e6", "2026-03-02", 7)])
    assert "1 of 2 files is new" in report and report.endswith("has 3 purchases, with 4 left out.\n")
    # One for each day: the files of the night before are gone.
    assert len(s3.glob(f"{output}/**/*.parquet")) == 2

    s3.rm(source, recursive=True)
    arrive("2026-03-03", event("e8", "today", 1))
    with pytest.raises(SystemExit, match="left as it was"):
        night()
    assert len(written()) == 3
