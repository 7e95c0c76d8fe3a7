"""The inputs. Each is made once, from real text if some is given and else from generated words."""

import json
import random
from collections.abc import Callable, Iterator
from functools import cached_property
from itertools import accumulate
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute
import pyarrow.csv
import pyarrow.parquet as pq


class Inputs:
    def __init__(self, folder: Path, text_file: Path | None, scale: float) -> None:
        self._folder = folder / f"{text_file.name if text_file else 'generated'}-{scale}"
        self._text_file, self._scale = text_file, scale

    def folder_of(self, name: str) -> Path:
        folder = self._folder / name
        if not folder.exists():
            draft = folder.with_suffix(".draft")
            draft.mkdir(parents=True, exist_ok=True)
            make: Callable[[Path], None] = getattr(self, f"_make_{name}")
            make(draft)
            draft.rename(folder)
        return folder

    @cached_property
    def _corpus(self) -> str:
        if self._text_file:
            with pa.input_stream(self._text_file) as stream:
                return " ".join(json.loads(line)["text"] for line in stream.read().splitlines())
        rng = random.Random(0)
        words = ["".join(rng.choices("etaoinshrdlucmf", k=rng.randint(1, 8))) for _ in range(20_000)]
        return " ".join(rng.choices(words, [1 / rank for rank in range(1, 20_001)], k=1_500_000))

    def _tables(self, files: int, rows: int, mean_length: int) -> Iterator[pa.Table]:
        """Passages at random places, so that no two rows are alike and a dictionary cannot shrink them."""
        rows = max(1, int(rows * self._scale) // files)
        for number in range(files):
            rng = np.random.default_rng([number, mean_length])
            lengths = rng.integers(mean_length // 2, mean_length * 3 // 2, rows).tolist()
            starts = rng.integers(len(self._corpus) - 2 * mean_length, size=rows).tolist()
            texts = [self._corpus[start : start + length] for start, length in zip(starts, lengths, strict=True)]
            ids = np.arange(number * rows, (number + 1) * rows)
            yield pa.table({"id": ids, "text": texts, "label": rng.integers(5, size=rows)})

    def _write(self, folder: Path, tables: Iterator[pa.Table], group_rows: int) -> None:
        for number, table in enumerate(tables):
            pq.write_table(table, folder / f"{number:05}.parquet", row_group_size=group_rows)

    def _make_passages(self, folder: Path) -> None:
        self._write(folder, self._tables(8, 1_600_000, 200), 50_000)

    def _make_twenty_files(self, folder: Path) -> None:
        self._write(folder, self._tables(21, 420_000, 200), 50_000)

    def _make_small(self, folder: Path) -> None:
        self._write(folder, self._tables(1, 1000, 200), 1000)

    def _make_two_million(self, folder: Path) -> None:
        self._write(folder, self._tables(8, 2_000_000, 60), 50_000)

    def _make_reviews(self, folder: Path) -> None:
        self._write(folder, self._tables(4, 24_000, 3900), 2000)

    def _make_ten_times(self, folder: Path) -> None:
        self._write(folder, self._tables(80, 16_000_000, 200), 50_000)

    def _make_many_files(self, folder: Path) -> None:
        self._write(folder, self._tables(2000, 400_000, 200), 50_000)

    def _make_wide(self, folder: Path) -> None:
        def widened(table: pa.Table) -> pa.Table:
            numbers = np.random.default_rng(table["id"][0].as_py()).random((97, len(table)), np.float32)
            return pa.table(table.to_pydict() | {f"x{at}": column for at, column in enumerate(numbers)})

        self._write(folder, map(widened, self._tables(8, 400_000, 200)), 25_000)

    def _make_nested(self, folder: Path) -> None:
        def spans(text: str) -> list[dict[str, object]]:
            return [{"tag": word, "start": at, "stop": at + len(word)} for at, word in enumerate(text.split()[:8])]

        tables = self._tables(8, 200_000, 60)
        self._write(
            folder,
            (each.append_column("spans", [list(map(spans, each["text"].to_pylist()))]) for each in tables),
            25_000,
        )

    def _make_skewed(self, folder: Path) -> None:
        """One file has most of the rows, in one row group, and another a few that are very long."""
        tables = [*self._tables(1, 600_000, 200), *self._tables(1, 2000, 50_000), *self._tables(20, 100_000, 200)]
        starts = accumulate(map(len, tables), initial=0)
        renumbered = (
            each.set_column(0, "id", [np.arange(len(each)) + at]) for each, at in zip(tables, starts, strict=False)
        )
        self._write(folder, renumbered, 1_000_000)

    def _make_tokens(self, folder: Path) -> None:
        def with_tokens(table: pa.Table) -> pa.Table:
            tokens = np.random.default_rng(table["id"][0].as_py()).zipf(1.2, (len(table), 512)) % 30_000
            return table.select(["id"]).append_column("input_ids", [list(tokens.astype(np.int32))])

        self._write(folder, map(with_tokens, self._tables(8, 400_000, 2)), 10_000)

    def _write_lines(self, folder: Path, tables: Iterator[pa.Table]) -> None:
        for number, table in enumerate(tables):
            (folder / f"{number:05}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in table.to_pylist()))

    def _make_json_lines(self, folder: Path) -> None:
        self._write_lines(folder, self._tables(2, 1_000_000, 200))

    def _make_small_files(self, folder: Path) -> None:
        self._write_lines(folder, self._tables(max(1, int(10_000 * self._scale)), 100_000, 200))

    def _make_csv(self, folder: Path) -> None:
        for number, table in enumerate(self._tables(2, 1_000_000, 200)):
            # Daft cannot read large files with line ends in their values.
            texts = pyarrow.compute.replace_substring(table["text"], "\n", " ")
            pyarrow.csv.write_csv(table.set_column(1, "text", texts), folder / f"{number:05}.csv")

    def _make_images(self, folder: Path) -> None:
        rng = np.random.default_rng(0)
        tables = (
            table.append_column("image", [[rng.bytes(100_000) for _ in range(len(table))]])
            for table in self._tables(8, 8000, 60)
        )
        self._write(folder, tables, 100)
