"""The main job three times, each in a new process: cold on Ray, warm, and after an edit. It needs no network."""

import gzip
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

JOB = """
import re, zlib
from oncemap import load_dataset

def clean(row):
    return {"text": row["text"].replace("<br />", " ").lower()}

def encode(text, max_length):
    return [zlib.crc32(word.encode()) % 30_000 for word in re.findall(r"\\w+", text)[:max_length]]

def tokenize(batch):
    return {"input_ids": [encode(text, max_length=512) for text in batch["text"]]}

ds = load_dataset("json", data_files="reviews-*.jsonl.gz", split="train")
ds = ds.map(clean).filter(lambda row: row["stars"] != 3)
ds = ds.map(tokenize, batched=True, batch_size=1000, num_proc=4, remove_columns=["text"])
print(ds.stats(), ds.explain(), f"The first row has {len(ds[0]['input_ids'])} tokens.", sep="\\n\\n")
"""


def write_reviews(folder: Path) -> None:
    rng = random.Random(0)
    words = ["The", "film", "plot", "cast", "was", "is", "never", "truly", "dull", "moving", "long", "<br />"]
    for part in range(4):
        with gzip.open(folder / f"reviews-{part}.jsonl.gz", "wt", compresslevel=1) as file:
            for _ in range(2500):
                print(json.dumps({"text": " ".join(rng.choices(words, k=400)), "stars": rng.randint(1, 5)}), file=file)


def run(title: str, job: str, folder: Path) -> None:
    print(f"\n=== {title}\n", flush=True)
    (folder / "job.py").write_text(job)
    settings = {"ONCEMAP_CACHE": str(folder / "cache"), "ONCEMAP_EXECUTOR": "ray"}
    began = time.perf_counter()
    subprocess.run([sys.executable, "job.py"], cwd=folder, env=os.environ | settings, check=True)
    print(f"The whole process took {time.perf_counter() - began:.1f} s.")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        write_reviews(Path(scratch))
        run("A cold run, on Ray", JOB, Path(scratch))
        run("The same job again", JOB, Path(scratch))
        run("After changing max_length to 128", JOB.replace("=512", "=128"), Path(scratch))
