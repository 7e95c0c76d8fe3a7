"""Tokenizes reviews row by row and in batches, repeats both, and then changes max_length.

Usage: python examples/tokenize_reviews.py reviews.jsonl.gz

Each line of the file needs a "text". It needs `transformers`, and downloads the tokenizer on first use.
"""

import sys
import time

from transformers import AutoTokenizer

from oncemap import load_dataset

tok = AutoTokenizer.from_pretrained("distilbert/distilbert-base-uncased")
ds = load_dataset("json", data_files=sys.argv[1], split="train")
max_length = 512


def tokenize(batch):
    return tok(batch["text"], padding="max_length", truncation=True, max_length=max_length)


def timed(title, **options):
    began = time.perf_counter()
    result = ds.map(tokenize, num_proc=4, remove_columns=["text"], **options)
    print(f"{title:<20}{time.perf_counter() - began:6.2f} s  {result.stats()[-1].explain()}")
    return result


timed("unbatched")
timed("batched", batched=True, batch_size=1000)
timed("unbatched again")
timed("batched again", batched=True, batch_size=1000)
max_length = 128
tokenized = timed("max_length=128", batched=True, batch_size=1000)
print(tokenized, tokenized[0].keys(), tokenized.cache_files)
