"""Chains that read the same in tf.data and here, with the elements that TensorFlow 2.22 gives.

To check them against TensorFlow, which the tests do not need, run this file with a Python that has it.
"""

import numpy as np


def ragged(D, lengths, fill):
    return D.from_tensor_slices(lengths).map(lambda n: fill([n], n))


CASES = {
    "apply": (
        lambda D, fill: D.range(5).map(lambda x: x * 2).apply(lambda ds: ds.skip(1)).repeat(2).batch(3),
        [[2, 4, 6], [8, 2, 4], [6, 8]],
    ),
    "drop remainder": (lambda D, fill: D.range(5).batch(2, True), [[0, 1], [2, 3]]),
    "map over batches": (lambda D, fill: D.range(4).batch(2).map(lambda x: x * x).unbatch(), [0, 1, 4, 9]),
    "endless": (lambda D, fill: D.range(2).repeat().batch(3).take(2), [[0, 1, 0], [1, 0, 1]]),
    "endless and empty": (lambda D, fill: D.range(0).repeat().take(3), []),
    "no repeat": (lambda D, fill: D.range(2).repeat(0), []),
    "shard": (lambda D, fill: D.range(7).shard(3, 1), [1, 4]),
    "zip": (
        lambda D, fill: D.zip((D.range(3), D.range(5, 9))).map(lambda a, b: (b, {"s": a + b})),
        [(5, {"s": 5}), (6, {"s": 7}), (7, {"s": 9})],
    ),
    "zip a dict": (
        lambda D, fill: D.zip({"a": D.range(2), "b": D.range(3).repeat()}),
        [{"a": 0, "b": 0}, {"a": 1, "b": 1}],
    ),
    "enumerate": (lambda D, fill: D.range(3, 6).enumerate(10).filter(lambda at, x: x != 4), [(10, 3), (12, 5)]),
    "slices of a nest": (
        lambda D, fill: D.from_tensor_slices(({"a": [1, 2]}, [3, 4])).batch(2),
        [({"a": [1, 2]}, [3, 4])],
    ),
    "scan": (
        lambda D, fill: D.range(1, 5).scan(np.int64(0), lambda total, x: (total + x, total * 10)),
        [0, 10, 30, 60],
    ),
    "window": (lambda D, fill: D.range(6).window(3, 2, 2).flat_map(lambda w: w.batch(3)), [[0, 2, 4], [2, 4], [4]]),
    "whole windows": (
        lambda D, fill: D.range(7).window(3, 1, 2, True).flat_map(lambda w: w.batch(3)),
        [[0, 2, 4], [1, 3, 5], [2, 4, 6]],
    ),
    "windows apart": (lambda D, fill: D.range(7).window(2, 3).flat_map(lambda w: w.batch(2)), [[0, 1], [3, 4], [6]]),
    "window per leaf": (
        lambda D, fill: D.range(3).enumerate(5).window(2).flat_map(lambda a, b: D.zip((a.batch(2), b.batch(2)))),
        [([5, 6], [0, 1]), ([7], [2])],
    ),
    "group by window": (
        lambda D, fill: D.range(9, 0, -1).group_by_window(lambda x: x % 4, lambda key, w: w.batch(9), 3),
        [[9, 5, 1], [8, 4], [6, 2], [7, 3]],
    ),
    "window size by key": (
        lambda D, fill: D.range(6).group_by_window(
            lambda x: x % 2, lambda key, w: w.map(lambda x: x + key * 10), window_size_func=lambda key: key * 2 + 1
        ),
        [0, 2, 4, 11, 13, 15],
    ),
    "interleave": (
        lambda D, fill: D.from_tensor_slices(np.int64([1, 3, 2])).interleave(lambda x: D.from_tensors(x).repeat(x), 2),
        [1, 3, 3, 2, 3, 2],
    ),
    "interleave in blocks": (
        lambda D, fill: D.from_tensor_slices(np.int64([4, 0, 2, 3, 0, 1])).interleave(
            lambda x: D.range(x * 10, x * 11), 3, 2, num_parallel_calls=2
        ),
        [40, 41, 20, 21, 42, 43, 30, 31, 32, 10],
    ),
    "padded batch": (
        lambda D, fill: ragged(D, [1, 3, 0, 2], fill).padded_batch(2),
        [[[1, 0, 0], [3, 3, 3]], [[0, 0], [2, 2]]],
    ),
    "padded to a shape": (
        lambda D, fill: ragged(D, [1, 2], fill).padded_batch(2, [3], -1),
        [[[1, -1, -1], [2, 2, -1]]],
    ),
    "buckets": (
        lambda D, fill: ragged(D, [3, 1, 4, 2, 1], fill).bucket_by_sequence_length(len, [3], [2, 3]),
        [[[1, 0], [2, 2]], [[1]], [[3, 3, 3, 0], [4, 4, 4, 4]]],
    ),
    "buckets padded to the boundary": (
        lambda D, fill: ragged(D, [1, 3, 1, 1], fill).bucket_by_sequence_length(
            len, [3, 5], [2, 1, 1], pad_to_bucket_boundary=True, drop_remainder=True
        ),
        [[[3, 3, 3, 0]], [[1, 0], [1, 0]]],
    ),
}


def plain(value):
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    return tuple(map(plain, value)) if isinstance(value, tuple) else np.asarray(value).tolist()


if __name__ == "__main__":
    import tensorflow as tf

    len = lambda tensor: tf.shape(tensor)[0]  # noqa: E731
    for name, (build, expected) in CASES.items():
        found = list(map(plain, build(tf.data.Dataset, tf.fill).as_numpy_iterator()))
        print("ok" if found == expected else f"DIFFERS: {found}", name)
