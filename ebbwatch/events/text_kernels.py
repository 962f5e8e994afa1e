"""The compiled loops behind `Texts`. They stand apart so that a sender can use `Texts` without Numba."""

from typing import Any

import numpy as np

from ebbwatch.compiled import Bytes, Ints, kernel


@kernel
def gather(data: Bytes, starts: Ints, ends: Ints, gap: int, out: Bytes) -> Bytes:
    size = 0
    for row in range(len(starts)):
        for at in range(starts[row], ends[row]):
            out[size] = data[at]
            size += 1
        size += gap
    return out


@kernel
def fingerprints(data: Bytes, starts: Ints, ends: Ints, out: Ints) -> Ints:
    for row in range(len(starts)):
        mixed: Any = np.uint64(0xCBF29CE484222325)  # FNV-1a, then a finaliser so that every bit is usable
        for at in range(starts[row], ends[row]):
            mixed = (mixed ^ np.uint64(data[np.uint64(at)])) * np.uint64(0x100000001B3)
        mixed = (mixed ^ (mixed >> np.uint64(33))) * np.uint64(0xFF51AFD7ED558CCD)
        out[row] = np.int64(mixed ^ (mixed >> np.uint64(33))) if ends[row] > starts[row] else 0
    return out


@kernel
def murmur2_partitions(data: Bytes, starts: Ints, ends: Ints, count: int, out: Ints) -> Ints:
    factor, low_32_bits = 0x5BD1E995, 0xFFFFFFFF
    for row in range(len(starts)):
        size = ends[row] - starts[row]
        tail = ends[row] - size % 4
        mixed = 0x9747B28C ^ size
        for at in range(starts[row], tail, 4):
            word: Any = 0
            for byte in range(4):
                word |= np.int64(data[at + byte]) << (8 * byte)
            word = word * factor & low_32_bits
            word = (word ^ word >> 24) * factor & low_32_bits
            mixed = (mixed * factor & low_32_bits) ^ word
        for at in range(tail, ends[row]):
            mixed ^= np.int64(data[at]) << (8 * (at - tail))
        if size % 4:
            mixed = mixed * factor & low_32_bits
        mixed = (mixed ^ mixed >> 13) * factor & low_32_bits
        out[row] = ((mixed ^ mixed >> 15) & 0x7FFFFFFF) % count if size else -1
    return out
