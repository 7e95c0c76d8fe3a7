"""Makes a corpus for a language model: cleans, filters, deduplicates, tokenizes and packs text. Run it again with
another --length, and only the packing is done again.

    pip install transformers
    python examples/language_corpus.py reviews.jsonl.gz s3://corpus/packed
"""

import argparse
import html
import unicodedata

from transformers import AutoTokenizer

from oncemap import load_dataset


def clean(row):
    text = unicodedata.normalize("NFC", html.unescape(row["text"] or ""))
    lines = (" ".join(line.split()) for line in text.splitlines())
    return {"text": "\n".join(line for line in lines if line)}


def is_prose(row, min_words):
    words = row["text"].split()
    return len(words) >= min_words and sum(any(map(str.isalpha, word)) for word in words) > len(words) / 2


def tokenize(batch, tokenizer):
    documents = tokenizer(batch["text"], add_special_tokens=False, verbose=False).input_ids
    return {"input_ids": [[*ids, tokenizer.eos_token_id] for ids in documents]}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("source", help="files with a column `text`")
    parser.add_argument("output", help="a folder or a bucket, for Parquet files")
    parser.add_argument("--tokenizer", default="openai-community/gpt2")
    parser.add_argument("--length", type=int, default=1024, help="tokens in a row")
    parser.add_argument("--min-words", type=int, default=50, help="shorter documents are left out")
    options = parser.parse_args()

    tokenizer = AutoTokenizer.from_pretrained(options.tokenizer)
    if tokenizer.eos_token_id is None:
        parser.error(f"{options.tokenizer} has no token for the end of a document.")

    documents = (
        load_dataset(options.source, split="all")
        .map(clean)
        .filter(is_prose, fn_kwargs={"min_words": options.min_words})
        .drop_duplicates("text")
    )
    if len(documents) == 0:
        raise SystemExit(f"No document in {options.source} is prose of at least {options.min_words} words.")

    packed = documents.map(tokenize, batched=True, fn_kwargs={"tokenizer": tokenizer}).pack(options.length, "input_ids")
    packed.write_parquet(options.output, overwrite=True)
    print(packed.stats())
