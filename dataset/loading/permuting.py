"""Permutations that are computed and never stored. Saved states rely on them, so they use no NumPy generator,
whose streams may change between releases.
"""

from typing import Any

import numpy as np

from oncemap.cache.digest import key_of
from oncemap.refs import Indices

Hashes = np.ndarray[Any, np.dtype[np.uint64]]

_ROUNDS = 8
_ODD = np.array([0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB], np.uint64)  # SplitMix64's


def salt_of(*parts: object) -> np.uint64:
    return np.uint64(int(key_of(*map(str, parts))[:16], 16))


def hashed(numbers: Indices | Hashes, salt: np.uint64 | Hashes) -> Hashes:
    bits: Hashes = numbers.view(np.uint64) * _ODD[0] + salt
    for factor in _ODD[1:]:
        bits ^= bits >> 31
        bits *= factor
    bits ^= bits >> 31
    return bits


def permuted(numbers: Indices, sizes: Indices, salts: Hashes) -> Indices:
    """Where each number goes in the permutation of `range(size)` that its salt chooses.

    It is a Feistel network on a square that just holds the range, applied again to what falls outside.
    """
    sides = (np.sqrt(sizes) + 1).astype(np.uint64)
    high, low = np.divmod(numbers.view(np.uint64), sides)
    keys = salts
    for _ in range(_ROUNDS):
        keys = keys * _ODD[1] + _ODD[0]
        bits = (low + keys) * _ODD[2]
        bits = (bits ^ bits >> 32) * _ODD[1]
        high += (bits >> 32) * sides >> 32
        high, low = low, np.minimum(high, high - sides)  # unsigned, so this is the remainder
    result: Indices = (high * sides + low).view(np.int64)
    if len(outside := np.flatnonzero(result >= sizes)):
        result[outside] = permuted(result[outside], sizes[outside], salts[outside])
    return result


def scrambled(numbers: Indices, bits: int, salts: Hashes) -> Indices:
    """Permutes `range(2**bits)` so that numbers which agree in their lowest bits still do, and no others."""
    result = numbers.copy()
    for bit in range(bits):
        below = numbers & ((1 << bit) - 1) | 1 << bit
        result ^= (below.view(np.uint64) * salts >> 63).view(np.int64) << bit
    return result


def reversed_bits(bits: int) -> Indices:
    """`range(2**bits)`, in an order in which any run of neighbours is evenly spread."""
    return np.arange(1 << bits).reshape([2] * bits).transpose().ravel()


def spread(numbers: Indices, size: int, salts: Hashes) -> Indices:
    """A random permutation of `range(size)`, a power of two, that takes neighbours evenly apart."""
    bits = size.bit_length() - 1
    return reversed_bits(bits)[scrambled(numbers, bits, salts)]
