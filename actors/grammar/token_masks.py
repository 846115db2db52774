"""Computes the token mask of every state of an automaton, by walking tries of the tokens from many states at once.

Most tokens are short, and most states of a length-bounded string allow the same short tokens. So tokens are grouped
into bands by length, and each band is walked from only one of each group of states that allow the same texts of that
length.
"""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray

from .automaton import DEAD, Automaton
from .vocabulary import Vocabulary

_BAND_LIMITS = (6, 10, 16)
_STATES_PER_WALK = 512
_PAIRS_PER_STEP = 1 << 15

_Indexes = NDArray[np.intp]


class _Level(NamedTuple):
    """The nodes at one depth of a trie."""

    first_child: _Indexes
    """For each node of the parent level, where its children start in this level. A final entry marks the end."""
    byte: NDArray[np.uint8]
    token: _Indexes
    """For each node, the index in the band of the token that ends there, or -1."""


class _Band(NamedTuple):
    tokens: _Indexes
    levels: list[_Level]


_bands: WeakKeyDictionary[Vocabulary, list[_Band]] = WeakKeyDictionary()


def token_masks(automaton: Automaton, vocabulary: Vocabulary) -> tuple[NDArray[np.uint32], NDArray[np.int32]]:
    """Return the distinct token masks, and the row of each state's mask. Row 0 is the empty mask."""
    if vocabulary not in _bands:
        _bands[vocabulary] = _make_bands(vocabulary)
    signatures = _signatures(automaton, _BAND_LIMITS[-1])
    parts, part_rows = [], []
    for band in _bands[vocabulary]:
        depth = len(band.levels)
        kinds = signatures[depth] if depth < len(signatures) else np.arange(len(automaton.transitions))
        _, representatives, kind_of_state = np.unique(kinds, return_index=True, return_inverse=True)
        masks, rows = _band_masks(automaton, band, representatives, vocabulary.mask_words)
        parts.append(masks)
        part_rows.append(rows[kind_of_state])
    combinations, rows = np.unique(np.stack(part_rows, axis=1), axis=0, return_inverse=True)
    masks = np.zeros((len(combinations), vocabulary.mask_words), np.uint32)
    for part, chosen in zip(parts, combinations.T, strict=True):
        masks |= part[chosen]
    return masks, rows.astype(np.int32)


def _signatures(automaton: Automaton, depth: int) -> list[NDArray[np.uint64]]:
    """For each length up to `depth`, compute a 64-bit hash per state of the texts up to that length that it allows."""
    states, columns = automaton.transitions.shape
    sources, classes = np.nonzero(automaton.transitions)
    targets = automaton.transitions[sources, classes].astype(np.intp)
    weights = np.frombuffer(np.random.default_rng(0).bytes(8 * columns), np.uint64)[classes] | np.uint64(1)
    moving, starts = np.unique(sources, return_index=True)
    signatures = [np.ones(states, np.uint64)]
    for _ in range(depth):
        mixed = (signatures[-1] ^ (signatures[-1] >> np.uint64(29))) * np.uint64(0x9E3779B97F4A7C15)
        mixed ^= mixed >> np.uint64(32)
        signatures.append(np.ones(states, np.uint64))
        signatures[-1][moving] += np.add.reduceat(mixed[targets] * weights, starts)
    return signatures


def _band_masks(automaton: Automaton, band: _Band, states: _Indexes, words: int) -> tuple[NDArray[np.uint32], _Indexes]:
    distinct = {bytes(-(-len(band.tokens) // 8)): 0}
    rows = []
    for start in range(0, len(states), _STATES_PER_WALK):
        chunk = states[start : start + _STATES_PER_WALK]
        allowed = np.zeros((len(chunk), len(band.tokens) + 1), np.bool_)  # The last column absorbs the token -1.
        for origins, tokens in _walk(automaton, band.levels, chunk):
            allowed[origins, tokens] = True
        rows += [distinct.setdefault(row.tobytes(), len(distinct)) for row in np.packbits(allowed[:, :-1], axis=1)]
    masks = np.empty((len(distinct), words), np.uint32)
    bits = np.zeros(32 * words, np.uint8)
    for packed, row in distinct.items():
        bits[band.tokens] = np.unpackbits(np.frombuffer(packed, np.uint8), count=len(band.tokens))
        masks[row] = np.packbits(bits, bitorder="little").view(np.uint32)
    return masks, np.array(rows)


def _walk(automaton: Automaton, levels: list[_Level], starts: _Indexes) -> Iterator[tuple[_Indexes, _Indexes]]:
    """Yield paired arrays of indexes into `starts` and the tokens of the trie that those states allow."""
    transitions, width = automaton.transitions.ravel(), automaton.transitions.shape[1]
    columns = [automaton.byte_classes[level.byte] for level in levels]
    pending = [(0, np.arange(len(starts)), starts, np.zeros(len(starts), np.intp))]
    while pending:
        depth, origins, states, nodes = pending.pop()
        first = levels[depth].first_child[nodes]
        counts = levels[depth].first_child[nodes + 1] - first
        parents = np.repeat(np.arange(len(nodes)), counts)
        nodes = (first + counts - np.cumsum(counts))[parents] + np.arange(len(parents))
        states = transitions[(states * width)[parents] + columns[depth][nodes]]
        alive = np.flatnonzero(states != DEAD)
        origins, states, nodes = origins[parents[alive]], states[alive], nodes[alive]
        yield origins, levels[depth].token[nodes]
        for start in range(0, len(nodes) if depth + 1 < len(levels) else 0, _PAIRS_PER_STEP):
            piece = slice(start, start + _PAIRS_PER_STEP)
            pending.append((depth + 1, origins[piece], states[piece], nodes[piece]))


def _make_bands(vocabulary: Vocabulary) -> list[_Band]:
    """Group the tokens into bands by length, and build a trie for each band.

    Tokens with the same text go into different bands, so that at most one token ends at a node.
    """
    members: dict[tuple[int, int], list[int]] = defaultdict(list)
    previous, copies = b"", 0
    for token, text in zip(vocabulary.sorted_ids.tolist(), vocabulary.sorted_texts, strict=True):
        previous, copies = text, copies + 1 if text == previous else 0
        members[bisect_left(_BAND_LIMITS, len(text)), copies].append(token)
    return [
        _Band(np.array(tokens), _make_levels([vocabulary.token_bytes[token] for token in tokens]))
        for tokens in members.values()
    ]


def _make_levels(sorted_texts: list[bytes]) -> list[_Level]:
    lengths = np.array([len(text) for text in sorted_texts])
    data, starts = np.frombuffer(b"".join(sorted_texts), np.uint8), np.cumsum(lengths) - lengths
    levels: list[_Level] = []
    texts, nodes, node_count = np.arange(len(lengths)), np.zeros(len(lengths), np.intp), 1
    while len(texts):
        edges, nodes = np.unique(nodes * 256 + data[starts[texts] + len(levels)], return_inverse=True)
        ending = lengths[texts] == len(levels) + 1
        token = np.full(len(edges), -1)
        token[nodes[ending]] = texts[ending]
        levels.append(_Level(np.searchsorted(edges // 256, np.arange(node_count + 1)), edges.astype(np.uint8), token))
        texts, nodes, node_count = texts[~ending], nodes[~ending], len(edges)
    return levels
