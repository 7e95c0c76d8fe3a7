"""Load and transform, until the result is on disk."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache, partial
from importlib import import_module
from typing import Any

from benchmarks import engines, floors
from benchmarks.case import Case, Contender, Place, Run, digest_of
from benchmarks.engines import CPUS

TOKENIZER = "distilbert/distilbert-base-uncased"


def count_words(row: Any) -> Any:
    return {"words": row["text"].count(" ") + 1}


def count_words_in_batch(batch: Any) -> Any:
    return {"words": [text.count(" ") + 1 for text in batch["text"]]}


def is_liked(row: Any) -> Any:
    return row["label"] >= 3


@cache
def make_tokenize() -> Any:
    tokenizer = import_module("transformers").AutoTokenizer.from_pretrained(TOKENIZER)
    return lambda batch: tokenizer(list(batch["text"]), padding="max_length", truncation=True, max_length=512)


def bare_loop(column: str, compute: floors.Compute | None, warm_up: Callable[[], object] = int) -> dict[str, Contender]:
    return floors.of_each_file(partial(floors.parquet_column, column, compute), warm_up)


def tokenize_all(texts: list[str]) -> object:
    return make_tokenize()({"text": texts})


def count_each(texts: list[str]) -> object:
    return [count_words({"text": text})["words"] for text in texts]


def count_all(texts: list[str]) -> object:
    return count_words_in_batch({"text": texts})


def test_each(labels: list[int]) -> object:
    return [is_liked({"label": label}) for label in labels]


def daft_count_words(daft: Any, frame: Any, use_process: bool) -> Any:
    count = daft.func(lambda text: text.count(" ") + 1, return_dtype=daft.DataType.int64(), use_process=use_process)
    return frame.with_column("words", count(daft.col("text")))


def daft_count_words_in_batch(daft: Any, frame: Any, use_process: bool) -> Any:
    count = daft.func.batch(return_dtype=daft.DataType.int64(), use_process=use_process)(
        lambda texts: [text.count(" ") + 1 for text in texts.to_pylist()]
    )
    return frame.with_column("words", count(daft.col("text")))


def daft_liked(daft: Any, frame: Any, use_process: bool) -> Any:
    test = daft.func(lambda label: label >= 3, return_dtype=daft.DataType.bool(), use_process=use_process)
    return frame.where(test(daft.col("label")))


@dataclass(frozen=True)
class Job:
    """One transform, in the words of each library."""

    method: str
    make_function: Callable[[], Any]
    checked: tuple[str, ...]
    options: dict[str, Any] = field(default_factory=dict)
    daft: Callable[[Any, Any, bool], Any] | None = None
    warm_up: Callable[[], object] = int
    floor: dict[str, Contender] = field(default_factory=dict)

    def oncemap(self, executor: str, place: Place) -> Run:
        function, load = self.make_function(), engines.oncemap_loader(place, executor, self.warm_up)

        def run() -> Callable[[], str]:
            result = getattr(load(), self.method)(function, **self.options)
            return lambda: digest_of(result.to_arrow(), self.checked)

        return run

    def datasets(self, num_proc: int | None, place: Place) -> Run:
        function, load = self.make_function(), engines.datasets_loader(place, num_proc)

        def run() -> Callable[[], str]:
            result = getattr(load(), self.method)(function, num_proc=num_proc, **self.options)
            return lambda: digest_of(engines.datasets_table(result), self.checked)

        return run

    def ray_data(self, place: Place) -> Run:
        function, data = self.make_function(), engines.started_ray_data(self.warm_up)
        removed = self.options.get("remove_columns", ())

        def merged(given: Any) -> Any:
            return {name: value for name, value in {**given, **function(given)}.items() if name not in removed}

        def run() -> Callable[[], str]:
            source = data.read_parquet(place.files)
            if self.method == "filter":
                result = source.filter(function)
            else:
                result = source.map_batches(merged, batch_size=1000) if self.options else source.map(merged)
            read = engines.written(result, place)
            return lambda: digest_of(read(), self.checked)

        return run

    def with_daft(self, use_process: bool, place: Place) -> Run:
        daft = engines.started_daft()

        def run() -> Callable[[], str]:
            assert self.daft is not None
            read = engines.written(self.daft(daft, daft.read_parquet(place.files), use_process), place)
            return lambda: digest_of(read(), self.checked)

        return run

    def contenders(self, cached_only: bool = False) -> dict[str, Contender]:
        found: dict[str, Contender] = {
            "oncemap: Ray": partial(self.oncemap, "ray"),
            "oncemap: default": partial(self.oncemap, "auto"),
            "datasets: 1 process": partial(self.datasets, None),
            f"datasets: {CPUS} processes": partial(self.datasets, CPUS),
        }
        if not cached_only:
            found["Ray Data"] = self.ray_data
            found |= self.floor
            if self.daft:
                found["Daft: threads"] = partial(self.with_daft, False)
                found["Daft: processes"] = partial(self.with_daft, True)
        return found


def daft_tokenize(daft: Any, frame: Any, use_process: bool) -> Any:
    tokenize = make_tokenize()
    names = ("input_ids", "token_type_ids", "attention_mask")
    kind = daft.DataType.struct(dict.fromkeys(names, daft.DataType.list(daft.DataType.int32())))

    @daft.func.batch(return_dtype=kind, use_process=use_process, batch_size=1000, unnest=True)
    def tokens(texts: Any) -> Any:
        arrow, found = import_module("pyarrow"), tokenize({"text": texts.to_pylist()})
        return arrow.StructArray.from_arrays([arrow.array(found[n], arrow.list_(arrow.int32())) for n in names], names)

    return frame.select("id", "label", tokens(daft.col("text")))


ROW_MAP = Job("map", lambda: count_words, ("words",), daft=daft_count_words, floor=bare_loop("text", count_each))
BATCH_MAP = Job(
    "map",
    lambda: count_words_in_batch,
    ("words",),
    {"batched": True},
    daft_count_words_in_batch,
    floor=bare_loop("text", count_all),
)
FILTER = Job("filter", lambda: is_liked, ("label",), daft=daft_liked, floor=bare_loop("label", test_each))
TOKENIZE = Job(
    "map",
    make_tokenize,
    ("input_ids", "attention_mask"),
    {"batched": True, "remove_columns": ["text"]},
    daft_tokenize,
    lambda: import_module("transformers").BertTokenizer,
    bare_loop("text", tokenize_all, make_tokenize),
)
DEFAULTS = {name: run for name, run in ROW_MAP.contenders(cached_only=True).items() if name != "oncemap: Ray"}

CASES = [
    Case("per-row map", "passages", 3, ROW_MAP.contenders()),
    Case("per-row filter", "passages", 5, FILTER.contenders()),
    Case("batched map", "passages", 2, BATCH_MAP.contenders()),
    Case("captions beside images", "images", 10, ROW_MAP.contenders()),
    Case("tokenize", "reviews", 1, TOKENIZE.contenders()),
    Case("warm rerun", "twenty_files", 2, DEFAULTS, earlier=slice(None), judged_by_process=True),
    Case("1,000 rows, cold", "small", 2, DEFAULTS, judged_by_process=True),
    Case("one file added to 20", "twenty_files", 10, ROW_MAP.contenders(cached_only=True), earlier=slice(1, None)),
]
