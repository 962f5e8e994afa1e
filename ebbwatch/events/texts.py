"""A column of text as bytes and bounds, which compiled loops can hash and compare."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from ebbwatch.compiled import Bools, Bytes, Ints, kernel

if TYPE_CHECKING:
    import polars as pl


@dataclass(frozen=True, slots=True)
class Texts:
    """Text `i` is the UTF-8 in `data[starts[i]:ends[i]]`. A missing text is empty."""

    data: Bytes
    starts: Ints
    ends: Ints

    @classmethod
    def of(cls, texts: Sequence[str]) -> Self:
        joined = "".join(texts)
        sizes = map(len, texts if joined.isascii() else map(str.encode, texts))
        return cls.packed(joined.encode(), np.fromiter(sizes, np.int64, len(texts)))

    @classmethod
    def of_series(cls, series: "pl.Series") -> Self:
        series = series.fill_null("")
        return cls.packed(series.str.join("").item().encode(), series.str.len_bytes().to_numpy().astype(np.int64))

    @classmethod
    def packed(cls, data: bytes, sizes: Ints) -> Self:
        ends = sizes.cumsum(dtype=np.int64)
        # A writable copy: Numba would compile every kernel a second time for read-only arrays.
        return cls(np.frombuffer(bytearray(data), np.uint8), ends - sizes, ends)

    def __len__(self) -> int:
        return len(self.starts)

    def __getitem__(self, rows: slice | Ints | Bools) -> Self:
        return type(self)(self.data, self.starts[rows], self.ends[rows])

    @property
    def sizes(self) -> Ints:
        return self.ends - self.starts

    def text(self, row: int) -> str:
        return self.data[self.starts[row] : self.ends[row]].tobytes().decode()

    def or_else(self, other: Self) -> Self:
        """With the other's text wherever this one's is empty."""
        empty = np.flatnonzero(self.sizes == 0)
        return self.replaced(empty, other[empty]) if len(empty) else self

    def replaced(self, rows: Ints, others: Self) -> Self:
        starts, ends = self.starts.copy(), self.ends.copy()
        starts[rows], ends[rows] = others.starts + len(self.data), others.ends + len(self.data)
        return type(self)(np.concatenate([self.data, others.data]), starts, ends)

    def to_bytes(self) -> bytes:
        """The texts end to end: with `sizes`, the inverse of `packed`."""
        return _gather(self.data, self.starts, self.ends, 0, np.empty(self.sizes.sum(), np.uint8)).tobytes()

    def to_list(self) -> list[str]:
        ended = np.full(self.sizes.sum() + len(self), 0xFF, np.uint8)  # UTF-8 never has this byte
        _gather(self.data, self.starts, self.ends, 1, ended)
        return ended.tobytes().decode(errors="surrogateescape").split("\udcff")[:-1]

    def fingerprints(self) -> Ints:
        """A 64-bit hash of each text that is the same in every release; 0 for an empty one."""
        return _fingerprints(self.data, self.starts, self.ends, np.empty(len(self), np.int64))

    def partitions(self, count: int) -> Ints:
        """The partition that Kafka's Java client gives each text as a key; -1 for an empty one."""
        return _murmur2_partitions(self.data, self.starts, self.ends, count, np.empty(len(self), np.int64))


@kernel
def _gather(data: Bytes, starts: Ints, ends: Ints, gap: int, out: Bytes) -> Bytes:
    size = 0
    for row in range(len(starts)):
        for at in range(starts[row], ends[row]):
            out[size] = data[at]
            size += 1
        size += gap
    return out


@kernel
def _fingerprints(data: Bytes, starts: Ints, ends: Ints, out: Ints) -> Ints:
    for row in range(len(starts)):
        mixed: Any = np.uint64(0xCBF29CE484222325)  # FNV-1a, then a finaliser so that every bit is usable
        for at in range(starts[row], ends[row]):
            mixed = (mixed ^ np.uint64(data[np.uint64(at)])) * np.uint64(0x100000001B3)
        mixed = (mixed ^ (mixed >> np.uint64(33))) * np.uint64(0xFF51AFD7ED558CCD)
        out[row] = np.int64(mixed ^ (mixed >> np.uint64(33))) if ends[row] > starts[row] else 0
    return out


@kernel
def _murmur2_partitions(data: Bytes, starts: Ints, ends: Ints, count: int, out: Ints) -> Ints:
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
