"""The table tier: every mask is precomputed, and an answer's position is a state of a byte automaton."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from ...params.structured import ConstraintError
from .automaton import DEAD, START, Automaton
from .closing import Closer, ClosingCursor
from .fast_forward import fast_forward_tokens, holds_any
from .token_masks import token_masks
from .vocabulary import Vocabulary

_NO_BYTE = -1


class MaskTable(NamedTuple):
    byte_classes: NDArray[np.uint8]
    transitions: NDArray[np.int32]
    accepting: NDArray[np.bool_]
    forced_bytes: NDArray[np.int16]
    """For each state, the only byte that can come next, or `_NO_BYTE`."""
    masks: NDArray[np.uint32]
    """The distinct token masks. Row 0 is the empty mask."""
    mask_rows: NDArray[np.int32]

    @classmethod
    def build(cls, automaton: Automaton, vocabulary: Vocabulary) -> Self:
        live = automaton.transitions != DEAD
        _, first_bytes, class_sizes = np.unique(automaton.byte_classes, return_index=True, return_counts=True)
        forced = (live @ class_sizes == 1) & ~automaton.accepting
        forced_bytes = np.where(forced, first_bytes[live.argmax(axis=1)], _NO_BYTE).astype(np.int16)
        return cls(*automaton, forced_bytes, *token_masks(automaton, vocabulary))

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in self)


class TableMatcher:
    """Looks up transitions and masks in a `MaskTable`, and creates a cursor for each answer.

    It reads single entries through memoryviews, which are faster than numpy indexing.
    """

    def __init__(self, table: MaskTable, vocabulary: Vocabulary) -> None:
        self.vocabulary = vocabulary
        self.masks = table.masks
        self.mask_rows = table.mask_rows.data
        self.accepting = table.accepting.data
        self.forced_tokens: dict[int, list[int]] = {}
        self._forced_bytes = table.forced_bytes.data
        self._byte_classes = table.byte_classes.tobytes()
        self._transitions = table.transitions.data

    def start(self, closer: Closer | None) -> "TableCursor":
        return TableCursor(self, closer)

    def state_after(self, state: int, tokens: Sequence[int]) -> int:
        for token in tokens:
            if not (text := self.vocabulary.token_bytes[token]):
                return DEAD
            state = self.state_after_text(state, text)
        return state

    def state_after_text(self, state: int, text: bytes) -> int:
        transitions = self._transitions
        for column in text.translate(self._byte_classes):
            state = transitions[state, column]
        return state

    def forced_text(self, state: int) -> bytes:
        text = bytearray()
        while (byte := self._forced_bytes[state]) != _NO_BYTE:
            text.append(byte)
            state = self._transitions[state, self._byte_classes[byte]]
        return bytes(text)


class TableCursor(ClosingCursor):
    def __init__(self, table: TableMatcher, closer: Closer | None, state: int = START) -> None:
        super().__init__(closer)
        self._table = table
        self._state = state

    @property
    def masks(self) -> NDArray[np.uint32]:
        """All masks of the table. Every cursor of the table returns the same array, so a device can cache it."""
        return self._table.masks

    @property
    def mask_row(self) -> int:
        """The row of `masks` for the current state."""
        row = self._table.mask_rows[self._state]
        if row == 0 and not self.can_end():
            raise ConstraintError("the answer cannot be continued: the tokenizer has no token for the required text")
        return row

    def fill_mask(self, mask: NDArray[np.uint32]) -> None:
        mask[:] = self._table.masks[self.mask_row]

    def advance(self, tokens: Sequence[int]) -> None:
        state = self._table.state_after(self._state, tokens)
        if state == DEAD:
            raise ConstraintError(f"the constraint does not allow the tokens {list(tokens)} here")
        self._state = state
        self._follow(tokens)

    def read(self, text: bytes) -> None:
        self._state = self._table.state_after_text(self._state, text)

    def copy(self) -> "TableCursor":
        """Return an independent cursor at the same position. The copy finds no closing tokens."""
        return TableCursor(self._table, None, self._state)

    def can_end(self) -> bool:
        return bool(self._table.accepting[self._state])

    def must_end(self) -> bool:
        return self._table.mask_rows[self._state] == 0 and self.can_end()

    def forced_tokens(self) -> list[int]:
        table, state = self._table, self._state
        if (tokens := table.forced_tokens.get(state)) is None:
            tokens = table.forced_tokens[state] = fast_forward_tokens(
                table.forced_text(state), table.vocabulary, self._allows_any_after
            )
        return tokens.copy()

    def _allows_any_after(self, tokens: Sequence[int], candidates: NDArray[np.int32]) -> bool:
        table = self._table
        return holds_any(table.masks[table.mask_rows[table.state_after(self._state, tokens)]], candidates)
