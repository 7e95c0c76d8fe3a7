"""Operations to draw random chains from. Each takes the library, a dataset and a small number."""

from hypothesis import strategies as st


def rows(count, start=0):
    return [
        {"n": n * 7 % 11, "word": "abc"[n % 3] * (n % 4), "maybe": None if n % 5 == 2 else n % 4, "d": {"x": n}}
        for n in range(start, start + count)
    ]


def other(library, ds, k):
    return ds.map(lambda row: {"n": row["n"] + 100}).take(k + 1)


def unbatched(window):
    return [{name: window[name][at] for name in ("n", "word", "maybe")} for at in range(len(window["n"]))]


def rename_and_back(ds):
    return ds.rename_column("n", "m").map(lambda row: {"m": row["m"] + 1}).rename_columns({"m": "n"})


# Each keeps the columns "n", "word" and "maybe", and works on a dataset that has rows.
LIKE_DATASETS = {
    "map": lambda library, ds, k: ds.map(lambda row: {"n": (row["n"] + k) % 13, f"k{k}": row["word"] + "!"}),
    "map with indices": lambda library, ds, k: ds.map(lambda row, at: {"at": at}, with_indices=True),
    "batched map": lambda library, ds, k: ds.map(
        lambda batch: {name: [value for value in batch[name] for _ in "ab"] for name in batch},
        batched=True,
        batch_size=k + 1,
    ),
    "filter": lambda library, ds, k: ds.filter(lambda row: row["n"] % (k + 2)),
    "shuffle": lambda library, ds, k: ds.shuffle(seed=k),
    "sort": lambda library, ds, k: ds.sort(
        ["maybe", "word"], reverse=[bool(k % 2), k > 2], null_placement="at_start" if k == 3 else "at_end"
    ),
    "select": lambda library, ds, k: ds.select([0] * (k % 3)) if k > 3 else ds.take(k + 9),
    "skip": lambda library, ds, k: ds.skip(1) if k else ds,
    "shard": lambda library, ds, k: ds.shard(2, 0, contiguous=bool(k % 2)),
    "repeat": lambda library, ds, k: ds.repeat(2),
    "rename": lambda library, ds, k: rename_and_back(ds),
    "select columns": lambda library, ds, k: ds.select_columns(["word", "maybe", "n"]),
    "flatten indices": lambda library, ds, k: ds.flatten_indices(),
    "cast": lambda library, ds, k: ds.cast(
        library.Features(ds.features | {"n": library.Value("int32" if k % 2 else "int64")})
    ),
    "concatenate": lambda library, ds, k: library.concatenate_datasets([ds, other(library, ds, k)]),
    "interleave": lambda library, ds, k: library.interleave_datasets(
        [ds, other(library, ds, k)],
        probabilities=[0.7, 0.3] if k % 2 else None,
        seed=k,
        stopping_strategy=["first_exhausted", "all_exhausted", "all_exhausted_without_replacement"][k % 3],
    ),
}

OURS_ONLY = {
    # After a concatenation, `flatten` in `datasets` loses the columns that it should make.
    "flatten": lambda library, ds, k: ds.flatten(),
    "buffered shuffle": lambda library, ds, k: ds.shuffle(k, buffer_size=k + 1),
    "random map": lambda library, ds, k: ds.random_map(lambda row, rng: row | {"n": int(rng.integers(13))}, seed=k),
    "flat map": lambda library, ds, k: ds.flat_map(lambda row: [row] * (row["n"] % 3)),
    "batch and unbatch": lambda library, ds, k: ds.batch(k + 1, drop_remainder=k == 2, batch_fn=list).unbatch(),
    "batch sizes": lambda library, ds, k: ds.map(
        lambda batch: {"size": [len(batch["n"])] * len(batch["n"])},
        batched=True,
        batch_size=k + 2,
        drop_last_batch=k == 3,
    ),
    "enumerate": lambda library, ds, k: ds.enumerate(k).map(lambda at, row: row | {"at": at}),
    "zip": lambda library, ds, k: ds.zip(ds.skip(k)).map(lambda first, second: first | {"n": second["n"]}),
    "window": lambda library, ds, k: ds.window(k + 1, 2).flat_map(lambda window: unbatched(window)[::-1]),
    "group": lambda library, ds, k: ds.group_by_window(lambda row: row["n"] % 3, lambda key, window: window, k + 1),
    "interleave rows": lambda library, ds, k: ds.interleave(lambda row: [row] * (row["n"] % 3), k + 1, 2),
    "scan": lambda library, ds, k: ds.scan(0, lambda total, row: (total + row["n"], row | {"total": total})),
    "drop duplicates": lambda library, ds, k: ds.drop_duplicates("n") if ds.take(1).to_list() else ds,
    "endless": lambda library, ds, k: ds.repeat().take(4 * k + 5),
}


def chains(operations, max_size):
    return st.lists(st.tuples(st.sampled_from(sorted(operations)), st.integers(0, 5)), min_size=1, max_size=max_size)
