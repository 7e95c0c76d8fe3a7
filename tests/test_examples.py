import subprocess
import sys

import pytest

from support import ROOT, write_jsonl


def run_example(name, *arguments):
    done = subprocess.run([sys.executable, ROOT / "examples" / name, *arguments], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_the_demo():
    cold, warm, edited = run_example("demo.py").split("===")[1:]
    assert cold.count(" ray\n") == cold.count("computed, first run") == warm.count(": reused") == 4
    assert edited.count(": reused") == 3 and "max_length: 512 → 128" in edited and "128 tokens" in edited


def test_tokenizing_reviews(tmp_path):
    from huggingface_hub import try_to_load_from_cache

    if not try_to_load_from_cache("distilbert/distilbert-base-uncased", "vocab.txt"):
        pytest.skip("The tokenizer has not been downloaded.")
    lines = run_example(
        "tokenize_reviews.py", write_jsonl(tmp_path / "a.jsonl", [{"text": "A fine film."}])
    ).splitlines()
    assert [line.endswith("reused") for line in lines[:5]] == [False, False, True, True, False]
    assert lines[4].endswith("recomputed, max_length: 512 → 128")
