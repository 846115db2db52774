"""The memory layout of a recurrent layer's state in its slot, and helpers that copy it between slots.

A slot is cut into parts that share nothing, so that threads can share one sequence. A part has some channels of a
short convolution, or some heads of one group with its own copy of what the group shares. It holds, in this order:

- the number of tokens so far, in a cache line of its own
- for each head, the logarithms of how far each logged update, and then the matrix, has decayed, in float32
- the convolution's last inputs, as a ring
- the keys of the logged updates, and then each head's values for them, as panels
- each head's matrix, as panels, and for bfloat16 the remainders that make it an exact float32
"""

from functools import cache

import numpy as np

from ..batch import NO_STATE
from ..specs import DeltaNet, Recurrence, ShortConvolution
from .jit import Array, helper
from .simd import LANES, Pointer, address_of, at, cast, load, prefetch_to_read, shifted, splat, store
from .tile import CACHE_LINE, COLUMNS

PERIOD = LANES
"""The number of token updates that the log holds before they are applied to the state matrix."""
PART_WIDTH = 512
"""The most channels or values in a part, unless one head has more."""

_SIZES = "taps", "parts", "group_parts", "heads", "key_size", "head_size", "key_room", "head_room", "channels"
_COLUMNS = "queries", "keys", "values", "gates", "rates", "steps"
_PLACES = "decays", "history", "logged_keys", "logged_values", "matrices", "remainders", "size"
_LAYOUT = np.dtype([(name, np.int64) for name in (*_SIZES, *_COLUMNS, *_PLACES)], align=True)
Layout = Array
"""A NumPy record that describes a state's layout. `heads` and `channels` are per part, and a `_room` is a padded size.
_COLUMNS are offsets in a projected row, and _PLACES are offsets in a part, counted in elements.
"""


def layout_of(layer: Recurrence, itemsize: int) -> Array:
    """Return a recurrent layer's state layout, as an array of one Layout record that kernels can take."""
    taps, channels = layer.convolution.weight.shape
    if isinstance(layer, ShortConvolution):
        return _short_layout(taps, channels, itemsize)
    if isinstance(layer, DeltaNet):
        return _matrix_layout(True, taps, layer.key_heads, layer.heads, layer.key_size, layer.head_size, itemsize)
    return _matrix_layout(False, taps, layer.groups, layer.heads, layer.state_size, layer.head_size, itemsize)


@cache
def _short_layout(taps: int, channels: int, itemsize: int) -> Array:
    own, history = _padded(min(channels, PART_WIDTH), 2 * LANES), CACHE_LINE // itemsize
    return _record(
        taps=taps, parts=-(-channels // own), channels=own, history=history, size=history + max(taps - 1, 1) * own
    )


@cache
def _matrix_layout(
    delta: bool, taps: int, groups: int, heads: int, key_size: int, head_size: int, itemsize: int
) -> Array:
    key_room, head_room, group = _padded(key_size, LANES), _padded(head_size, COLUMNS), heads // groups
    own = max(count for count in range(1, max(PART_WIDTH // head_room, 1) + 1) if group % count == 0)
    channels, matrices = 2 * key_room + own * head_room, own * key_room * head_room
    lengths = [
        CACHE_LINE // itemsize,
        own * 2 * CACHE_LINE // itemsize,
        max(taps - 1, 1) * channels,
        PERIOD * key_room,
        own * PERIOD * head_room,
        matrices,
        matrices if itemsize < 4 else 0,
    ]
    keys, values = groups * key_size, heads * head_size
    end = 2 * (keys + values)
    if delta:
        columns = 0, keys, 2 * keys, end - values, end, end + heads
    else:
        columns = values + keys, values, 0, end - values, end, end
    sizes = taps, heads // own, group // own, own, key_size, head_size, key_room, head_room, channels
    return np.array([(*sizes, *columns, *np.cumsum(lengths))], _LAYOUT)


def _record(**fields: int) -> Array:
    return np.array([tuple(fields.get(name, 0) for name in _LAYOUT.names or ())], _LAYOUT)


def _padded(size: int, unit: int) -> int:
    return -(-size // unit) * unit


@helper
def open_part(states: Array, source: int, target: int, start: int, size: int, spare: Pointer) -> Pointer:
    """Copy one part of a sequence's starting state to its target slot, or to `spare` if none, and return it."""
    state = spare if target == NO_STATE else at(states, target, start)
    if source == NO_STATE:
        for offset in range(0, size * states.itemsize // 4, LANES):
            store(cast(state, np.float32), offset, splat(0.0))
    else:
        _copy(at(states, source, start), size * states.itemsize, state)
    return state


@helper
def keep_part(state: Pointer, states: Array, target: int, start: int, size: int) -> None:
    if target != NO_STATE:
        _copy(state, size * states.itemsize, at(states, target, start))


@helper
def _copy(source: Pointer, length: int, target: Pointer) -> None:
    if address_of(source) != address_of(target):
        for offset in range(0, length // 4, LANES):
            store(cast(target, np.float32), offset, load(cast(source, np.float32), offset))


@helper
def counter_of(state: Pointer) -> Pointer:
    return cast(state, np.int64)


@helper
def fetch(start: Pointer, length: int) -> None:
    """Prefetch `length` bytes from `start` for reading."""
    for offset in range(0, length, CACHE_LINE):
        prefetch_to_read(shifted(cast(start, np.uint8), offset))
