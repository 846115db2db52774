"""Makes the requests of a long text's chunks, with the model's own tokenizer."""

import hashlib
from collections.abc import Iterator

from ...actors.engine.models.checkpoint import Checkpoint
from ...actors.engine.requests.tokenization import PromptEncoder
from ...params.config import EngineConfig
from ...params.errors import InputError
from ...params.requests import ChatPrompt, Request
from .rows import BadRow, LongRequest
from .splitting import Splitter, Stretch
from .task import Task

_SPARE_TOKENS = 8  # Where a chunk meets the template, either may be spelt in more tokens than it is alone.
_LEAST_SHARE = 4
"""With `auto`, a chunk gets a quarter of the context's room, however large max_tokens is."""


class Chunker:
    """Threads may share it. A tokenizer that cannot be loaded here is an InputError."""

    def __init__(self, config: EngineConfig, task: Task, first_max_tokens: int | None) -> None:
        """`first_max_tokens` is what the task's max_tokens counts as, where the chunks must stay as they were."""
        checkpoint = Checkpoint(config)
        self._task, self._first_max_tokens = task, first_max_tokens
        self._context = checkpoint.max_model_len
        self._encoder = PromptEncoder(checkpoint.tokenizer)
        self._splitter = Splitter(checkpoint.tokenizer.backend_tokenizer)

    def size(self, row: LongRequest) -> int:
        """The most tokens in a chunk of this row. A row with no room for one is an InputError."""
        if isinstance(self._task.chunk_tokens, int):
            return self._task.chunk_tokens
        _, around = self._encoder.encode(self._request(row, "", 0).prompt, self._context)
        room = self._context - len(around) - _SPARE_TOKENS * row.mentions
        assert row.params is not None
        max_tokens = row.params.max_tokens
        if self._first_max_tokens is not None and max_tokens == self._task.sampling_params.max_tokens:
            max_tokens = self._first_max_tokens
        size = max(room - (max_tokens or room // 2), room // _LEAST_SHARE) // row.mentions
        if size <= self._task.chunk_overlap:
            overlap = f", and chunk_overlap is {self._task.chunk_overlap}" * bool(self._task.chunk_overlap)
            raise InputError(
                f"the rest of the prompt has {len(around)} tokens and max_model_len is {self._context}, "
                f"which leaves {max(size, 0)} for a chunk{overlap}"
            )
        return size

    def requests(self, row: LongRequest, size: int) -> Iterator[tuple[Stretch, Request | BadRow]]:
        """The text is split only as far as its requests are asked for."""
        for index, stretch in enumerate(self._splitter.split(row.text, size, self._task.chunk_overlap)):
            try:
                yield stretch, self._request(row, row.text[stretch.start : stretch.end], index)
            except ValueError as error:
                assert row.params is not None
                yield stretch, BadRow(str(error), row.params)

    def _request(self, row: LongRequest, text: str, index: int) -> Request:
        request = row.of_chunk(text)
        assert isinstance(request.prompt, ChatPrompt) and isinstance(row.prompt, ChatPrompt)
        request.prompt.now = row.prompt.now
        # The first chunk has the row's noise, so a text that needs no splitting gets the answer that it would without.
        salt = hashlib.sha256(f"{row.salt} {index}".encode()).digest()[:7]
        request.salt = int.from_bytes(salt) if index else row.salt
        return request
