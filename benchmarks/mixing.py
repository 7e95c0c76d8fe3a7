"""How well a loader mixes a source that is sorted by label, and how much of it a rank reads. Run as a module."""

from collections.abc import Iterable

import numpy as np

from oncemap import Dataset, concatenate_datasets

ROWS, LABELS, GLOBAL_BATCH, RANKS, BUFFER_ROWS = 1_000_000, 10, 1024, 8, 10_000


def unevenness(batches: Iterable[np.ndarray]) -> str:
    """The share of a batch's rows that would need another label for it to have the dataset's proportions."""
    counts = np.array([np.bincount(batch * LABELS // ROWS, minlength=LABELS) for batch in batches])
    return f"{np.abs(counts / counts.sum(1, keepdims=True) - 1 / LABELS).sum(1).mean() / 2:.1%}"


def in_batches(order: np.ndarray, size: int) -> np.ndarray:
    return order[: len(order) // size * size].reshape(-1, size)


def both_sizes(order: np.ndarray) -> str:
    return " | ".join(unevenness(in_batches(order, size)) for size in (GLOBAL_BATCH, GLOBAL_BATCH // RANKS))


def main() -> None:
    rng, own = np.random.default_rng(0), GLOBAL_BATCH // RANKS
    print("| Order | Blocks | Global batch | One rank's batch | Rows in that rank's blocks |\n|---|--:|--:|--:|--:|")
    uniform = rng.permutation(ROWS)
    print(f"| uniform | | {both_sizes(uniform)} | 100% |")
    for count in (16, 100, 1000, 10_000):
        weights = rng.uniform(0.5, 1.5, count).cumsum()
        bounds = np.array([0, *(weights / weights[-1] * ROWS).round().astype(int)])
        blocks = [Dataset.from_dict({"n": rows}) for rows in np.split(np.arange(ROWS), bounds[1:-1])]
        ds, options = concatenate_datasets(blocks).with_format("numpy"), {"shuffle": True, "drop_remainder": True}
        whole = [batch["n"] for batch in ds.loader(GLOBAL_BATCH, **options)]
        mine = [batch["n"] for batch in ds.loader(own, rank=3, world_size=RANKS, **options)]
        share = np.diff(bounds)[np.unique(np.searchsorted(bounds, np.concatenate(mine), "right") - 1)].sum() / ROWS
        print(f"| loader | {count:,} | {unevenness(whole)} | {unevenness(mine)} | {share:.1%} |")
        if count == 1000:
            stream = concatenate_datasets([blocks[at] for at in rng.permutation(count)]).shuffle(
                0, buffer_size=BUFFER_ROWS
            )
            order = stream.with_format("numpy")["n"][:]
            print(f"| shuffled blocks, and a buffer of {BUFFER_ROWS:,} | {count:,} | {both_sizes(order)} | |")


if __name__ == "__main__":
    main()
