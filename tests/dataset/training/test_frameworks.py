"""Datasets and loaders in torch, Trainer, Ray Train and Grain."""

import json
import runpy
import subprocess
import sys
import tracemalloc

import numpy as np
import pytest

import oncemap
from loaders import flat, global_batches, numbered
from support import ROOT, free_port, in_files, make_tokenizer, run_script, write_jsonl, write_parquet

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.filterwarnings("ignore:.*(multi-threaded|pin_memory)")


def test_two_processes_of_torch_distributed_see_each_row_once_an_epoch(tmp_path):
    ds = in_files(tmp_path / "in", *([{"n": 100 * file + n} for n in range(9 + file)] for file in range(5)))
    script = f"""
        import json, torch, torch.distributed as dist, oncemap
        def main(rank):
            dist.init_process_group("gloo", "tcp://127.0.0.1:{free_port()}", rank=rank, world_size=2)
            ds, steps = oncemap.load_dataset("in", split="train"), []
            for batch in ds.loader(4, shuffle=True, num_epochs=2, format="torch"):
                dist.all_gather_object(both := [None, None], batch["n"].tolist())
                steps.append(both[0] + both[1])
            refusals = []
            for own, seed in ((ds.shuffle(rank), 0), (ds, rank)):
                try:
                    next(iter(own.loader(4, shuffle=True, seed=seed)))
                except ValueError as error:
                    refusals.append(str(error).split(",")[0].split("has ")[1])
            dist.all_gather_object(both, refusals)
            assert sorted(sum(both, [])) == ["another seed or order", "other data"]
            if rank == 0:
                print(json.dumps(steps), flush=True)
        torch.multiprocessing.start_processes(main, nprocs=2, start_method="fork")
    """
    steps = json.loads(run_script(script, tmp_path, GLOO_SOCKET_IFNAME="lo").stdout.splitlines()[-1])
    assert sorted(flat(steps[:7])) == sorted(flat(steps[7:])) == list(ds["n"])
    assert steps == global_batches([ds.loader(8, shuffle=True, num_epochs=2)])


@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_eager_and_lazy_datasets_in_a_dataloader(start, tmp_path):
    ds = in_files(tmp_path / "in", *([{"n": 10 * file + n} for n in range(10)] for file in range(3)))
    ds = ds.map(lambda row: {"ids": [row["n"]] * 3}).filter(lambda row: row["n"] % 4).with_format("torch")
    ds[0]
    eager = torch.utils.data.DataLoader(ds, 4, shuffle=True, num_workers=1, multiprocessing_context=start)
    assert sorted(torch.cat([batch["ids"][:, 2] for batch in eager]).tolist()) == [n for n in range(30) if n % 4]
    stream = ds.lazy().map(lambda row: {"n": -row["n"]}).repeat().take(50)
    lazy = torch.utils.data.DataLoader(stream, None, num_workers=2, multiprocessing_context=start)
    assert [int(row["n"]) for row in lazy] == [int(row["n"]) for row in stream]


def test_forked_workers_verify_large_objects():
    ds = numbered(2).map(lambda row: {"blob": bytes([row["n"]]) * 5_000_000})
    batches = torch.utils.data.DataLoader(ds, 2, num_workers=1, multiprocessing_context="fork", timeout=30)
    assert [list(map(len, batch["blob"])) for batch in batches] == [[5_000_000] * 2]


def test_a_stream_is_shuffled_anew_after_set_epoch():
    stream = numbered(30).lazy().shuffle(0, buffer_size=10)
    first, both = list(stream), list(stream.repeat(2))
    batches = torch.utils.data.DataLoader(stream, None, num_workers=1, persistent_workers=True)
    for epoch in (0, 1):
        stream.set_epoch(epoch)
        assert list(batches) == list(stream) == both[30 * epoch :][:30]
    assert flat(stream.loader(4, collate_fn=list)) == both[30:] != first


def test_reading_all_over_a_large_dataset_keeps_no_decoded_blocks(tmp_path, monkeypatch):
    import pyarrow as pa

    monkeypatch.setattr("oncemap.rows.MAX_UNCOPIED_BYTES", 1 << 20)
    path = write_parquet(tmp_path / "a.parquet", {"x": np.random.default_rng(0).random(640_000)}, row_group_size=16_000)
    ds = oncemap.load_dataset("parquet", data_files=path, split="train")
    for _ in range(20):
        ds[0]
    batches = iter(torch.utils.data.DataLoader(ds, 256, sampler=torch.randint(len(ds), (256 * 60,)).tolist()))
    before = pa.total_allocated_bytes()
    tracemalloc.start()
    assert sum(len(batch["x"]) for batch in batches) == 256 * 60
    grown = tracemalloc.get_traced_memory()[0] + pa.total_allocated_bytes() - before
    tracemalloc.stop()
    assert grown < 1e6


def test_trainer_trains_on_the_output_of_the_tokenizing_example(tmp_path, monkeypatch):
    pytest.importorskip("accelerate")
    import transformers

    monkeypatch.setattr(transformers.AutoTokenizer, "from_pretrained", lambda name: make_tokenizer())
    reviews = [{"text": f"the film was {word}", "label": label} for label, word in enumerate(["bad", "good"])] * 16
    monkeypatch.setattr(sys, "argv", ["", write_jsonl(tmp_path / "reviews.jsonl", reviews)])
    tokenized = runpy.run_path(ROOT / "examples/tokenize_reviews.py")["tokenized"]
    transformers.set_seed(0)
    config = transformers.DistilBertConfig(
        vocab_size=16, dim=16, hidden_dim=16, n_layers=1, n_heads=2, initializer_range=0.3
    )
    model = transformers.DistilBertForSequenceClassification(config)
    for ds in (tokenized, tokenized.lazy().shuffle(0, buffer_size=8)):
        arguments = transformers.TrainingArguments(
            str(tmp_path), max_steps=40, learning_rate=0.02, use_cpu=True, save_strategy="no", disable_tqdm=True
        )
        trainer = transformers.Trainer(model, arguments, train_dataset=ds)
        trainer.train()
        assert trainer.evaluate(tokenized)["eval_loss"] < 0.1


def test_ray_trains_workers_divide_a_lazy_dataset(tmp_path):
    script = """
        import json, os, ray.train, ray.train.torch, oncemap
        base = oncemap.Dataset.from_dict({"n": range(20)}).map(lambda row: {"n": row["n"] + 1})
        ds, folder = base.lazy().random_map(lambda row, rng: row["n"] + rng.random(), seed=0), os.getcwd()
        def train():
            seen = [batch.tolist() for batch in ds.loader(5, shuffle=True, num_epochs=2)]
            with open(f"{folder}/{ray.train.get_context().get_world_rank()}.json", "w") as file:
                json.dump(seen, file)
        scaling = ray.train.ScalingConfig(num_workers=2, resources_per_worker={"CPU": 0.5})
        run = ray.train.RunConfig(storage_path=folder)
        ray.train.torch.TorchTrainer(train, scaling_config=scaling, run_config=run).fit()
        print(json.dumps(list(ds.repeat(2))))
    """
    expected = json.loads(
        run_script(script, tmp_path, ONCEMAP_EXECUTOR="ray", GLOO_SOCKET_IFNAME="lo").stdout.splitlines()[-1]
    )
    seen = [flat(json.loads((tmp_path / f"{rank}.json").read_text())) for rank in (0, 1)]
    assert len(seen[0]) == len(set(seen[1])) == 20 and sorted(flat(seen)) == sorted(expected)


def test_a_dataset_is_a_source_for_grain(tmp_path):
    grain = pytest.importorskip("grain")
    ds = in_files(tmp_path / "in", [{"n": n} for n in range(9)], [{"n": 9}]).map(lambda row: {"m": -row["n"]})
    ours, plain = (grain.MapDataset.source(each).shuffle(seed=1).batch(4).to_iter_dataset() for each in (ds, list(ds)))
    assert repr(list(ours)) == repr(list(plain))


def test_the_fine_tuning_example_is_killed_and_resumes(tmp_path, monkeypatch, capsys):
    import transformers

    model, tokenizer = tmp_path / "model", make_tokenizer()
    tokenizer.eos_token = "[SEP]"
    tokenizer.save_pretrained(model)
    config = transformers.GPT2Config(vocab_size=16, n_embd=8, n_layer=1, n_head=1, bos_token_id=2, eos_token_id=3)
    transformers.GPT2LMHeadModel(config).save_pretrained(model)
    words = np.random.default_rng(0).choice(["the", "film", "was", "good", "plot"], (30, 9))
    source = write_jsonl(tmp_path / "text.jsonl", [{"text": " ".join(each)} for each in words])

    def command(output):
        options = ["--model", model, "--length", 16, "--steps", 12, "--save-every", 4]
        return list(map(str, [ROOT / "examples/fine_tune.py", source, tmp_path / output, *options]))

    def losses(output):
        monkeypatch.setattr(sys, "argv", command(output))
        runpy.run_path(sys.argv[0], run_name="__main__")
        return capsys.readouterr().out.splitlines()

    killed = subprocess.run([sys.executable, *command("killed"), "--die-at", "6"], capture_output=True, text=True)
    whole = losses("whole")
    assert killed.returncode == -9 and killed.stdout.splitlines() == whole[:6], killed.stderr
    assert losses("killed") == whole[4:] and len(whole) == 12
