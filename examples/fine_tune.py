"""Tokenizes and packs text, and fine-tunes a small language model on it. Kill it and start it again: it goes on from
the last checkpoint, with the batches that it would have had, on any number of ranks.

    pip install torch transformers
    python examples/fine_tune.py reviews.jsonl.gz run/ --die-at 25
    torchrun --nproc-per-node 2 examples/fine_tune.py reviews.jsonl.gz run/
"""

import argparse
import os
import signal
from itertools import islice
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from oncemap import load_dataset


def prepare(source, model_name, length):
    tokenizer = AutoTokenizer.from_pretrained(model_name)

    def tokenize(batch):
        return {
            "input_ids": [[*ids, tokenizer.eos_token_id] for ids in tokenizer(batch["text"], verbose=False).input_ids]
        }

    return load_dataset(source, split="all").map(tokenize, batched=True).pack(length, "input_ids")


def loss_of(model, batch):
    # Padding has no segment, and a document's first token does not follow from the one before it.
    labels = batch["input_ids"].masked_fill(batch["input_ids_positions"] == 0, -100)
    return model(batch["input_ids"], position_ids=batch["input_ids_positions"], labels=labels, use_cache=False).loss


def train(options):
    rank, world_size = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    model = AutoModelForCausalLM.from_pretrained(options.model).train()
    optimizer = torch.optim.AdamW(model.parameters(), 5e-5)
    if world_size > 1:
        torch.distributed.init_process_group("gloo")
    replica = torch.nn.parallel.DistributedDataParallel(model) if world_size > 1 else model

    ds = prepare(options.source, options.model, options.length)
    loader = ds.loader(options.batch // world_size, shuffle=True, num_epochs=None, drop_remainder=True, format="torch")

    parts, checkpoint, done = {"model": model, "optimizer": optimizer, "loader": loader}, options.output / "last.pt", 0
    if checkpoint.exists():
        saved = torch.load(checkpoint)
        done = saved["step"]
        for name, part in parts.items():
            part.load_state_dict(saved[name])

    for step, batch in enumerate(islice(loader, max(options.steps - done, 0)), done + 1):
        torch.manual_seed(step * world_size + rank)  # for dropout
        loss = loss_of(replica, batch)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if rank == 0:
            print(f"step {step}: loss {loss.item():.4f}", flush=True)
        if rank == 0 and (step % options.save_every == 0 or step == options.steps):
            options.output.mkdir(parents=True, exist_ok=True)
            draft = checkpoint.with_suffix(".draft")
            torch.save({"step": step} | {name: part.state_dict() for name, part in parts.items()}, draft)
            draft.replace(checkpoint)
        if step == options.die_at:
            os.kill(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("source", help="files with a column `text`")
    parser.add_argument("output", type=Path, help="a folder for the checkpoint")
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--length", type=int, default=128, help="tokens in a row")
    parser.add_argument("--batch", type=int, default=4, help="rows of all ranks together")
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--save-every", type=int, default=10)
    parser.add_argument("--die-at", type=int, help="kills itself after this step")
    train(parser.parse_args())
