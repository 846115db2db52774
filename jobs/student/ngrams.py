"""Counts hashed word and character n-grams. Stored students rely on the hashes, so they must never change."""

import re
import zlib
from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

_WORD = re.compile(r"\w+|[^\w\s]")
_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)
_BITS = 30


def ngram_counts(texts: Sequence[str]) -> sparse.csr_array:
    """Count each text's word 1-2-grams and character 3-4-grams, for all texts at once."""
    words = [_WORD.findall(text.casefold()) for text in texts]
    lines = [f" {' '.join(each)} " for each in words]
    word_codes = np.array([zlib.crc32(word.encode()) for each in words for word in each], np.uint64)
    characters = np.frombuffer("".join(lines).encode("utf-32-le"), np.uint32).astype(np.uint64)
    keys = [*_keys(word_codes, list(map(len, words)), (1, 2)), *_keys(characters, list(map(len, lines)), (3, 4))]
    found, counts = np.unique(np.concatenate(keys), return_counts=True)
    starts = np.searchsorted(found >> _BITS, np.arange(len(texts) + 1))
    return sparse.csr_array((counts.astype(np.float32), found % 2**_BITS, starts), shape=(len(texts), 2**_BITS))


def _keys(units: NDArray[np.uint64], lengths: list[int], sizes: tuple[int, int]) -> Iterator[NDArray[np.int64]]:
    """Yield an array of keys for each n-gram size. A key has the text's index in its high bits, then the hash."""
    owners, hashes = np.repeat(np.arange(len(lengths)), lengths), units * _MULTIPLIER
    for size in range(1, sizes[1] + 1):
        if size > 1:
            hashes = (hashes[:-1] ^ units[size - 1 :]) * _MULTIPLIER
        if size in sizes:
            keys = owners[size - 1 :] << _BITS | (hashes >> np.uint64(64 - _BITS)).astype(np.int64)
            yield keys[owners[: len(hashes)] == owners[size - 1 :]]
