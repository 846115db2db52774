"""Asks about a long text in chunks, and merges the chunks' answers or gives each an output row."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from itertools import islice
from typing import TYPE_CHECKING, Any, NamedTuple

import msgspec

from ...params.errors import InputError
from ...params.outputs import Span
from ...params.requests import Request
from .answers import Answer, Asker, Question
from .merging import Merger
from .rows import RowReader
from .splitting import Splitter, Stretch
from .step import Rounds, RowKey
from .task import AUTO, TaskConfig, require_mergeable

if TYPE_CHECKING:
    from ...actors.engine.requests.tokenization import PromptEncoder

_SPARE_TOKENS = 8  # Where a chunk meets the template, either may be spelt in more tokens than it is alone.
_LEAST_SHARE = 4
"""With `auto`, a chunk gets a quarter of the context's room, however large max_tokens is."""


class _Tokenization(NamedTuple):
    context: int
    encoder: "PromptEncoder"
    splitter: Splitter


class Chunked:
    """Splits each question's source with the model's tokenizer, and has another asker answer the chunks."""

    def __init__(self, inner: Asker, reader: RowReader, task: TaskConfig, state: Mapping[str, Any]) -> None:
        self._source = reader.require_source("chunk_tokens")
        self._mentions = reader.template.columns.count(self._source)
        if not self._mentions:
            raise InputError(f"chunk_tokens splits {self._source!r}, so the prompt must name it as {{{self._source}}}")
        self._inner, self._reader, self._task, self._merger = inner, reader, task, Merger()
        self._first_max_tokens: int | None = state.get("max_tokens")

    def fit(self) -> dict[str, Any]:
        """Load the tokenizer before the job changes anything, and return what later runs need to split alike."""
        _ = self._tokenization
        if self._task.chunk_tokens == AUTO and not self._task.merge_chunks:  # A retry may raise max_tokens.
            return {"max_tokens": self._task.sampling_params.max_tokens or 0}
        return {}

    def ask(self, questions: Sequence[Question]) -> Rounds[list[list[Answer]]]:
        split = list(map(self._split, questions))
        answers = iter((yield from self._inner.ask([chunk for _, chunks in split for chunk in chunks])))
        results = []
        for question, (stretches, chunks) in zip(questions, split, strict=True):
            of_chunks = list(islice(answers, len(chunks)))
            if not stretches:
                results.append(of_chunks[0])
            elif self._task.merge_chunks:
                results.append(self._merger.merge(chunks[0].key, question.texts[self._source], stretches, of_chunks))
            else:
                placed = map(_placed, chunks, stretches, of_chunks)
                results.append([answer for of_chunk in placed for answer in of_chunk])
        return results

    def _split(self, question: Question) -> tuple[list[Stretch], list[Question]]:
        """Return a row's chunks and their questions. A row that cannot be split has no chunks and one question."""
        if question.error is not None:
            return [], [question]
        key, text = question.key, question.texts[self._source]
        if key.span is not None:
            start, end = key.span
            chunk = text if len(text) == end - start else text[start:end]  # The output's cell may be just the chunk.
            return [Stretch(start, end, 0)], [self._about(chunk, question, key)]
        splitter = self._tokenization.splitter
        try:
            if self._task.merge_chunks:
                require_mergeable(question.params)
            if key.row is None:
                key = key.identified(self._request(question))
            stretches = list(splitter.split(text, self._size(question), self._task.chunk_overlap))
        except ValueError as error:
            return [], [msgspec.structs.replace(question, error=str(error))]
        return stretches, [
            self._about(text[start:end], question, key._replace(chunk=index))
            for index, (start, end, _) in enumerate(stretches)
        ]

    def _about(self, text: str, question: Question, key: RowKey) -> Question:
        return msgspec.structs.replace(question, key=key, texts=question.texts | {self._source: text})

    def _request(self, question: Question) -> Request:
        if not isinstance(request := self._reader.request(question, with_source=False), Request):
            raise InputError(request.outputs[0].error)
        return request

    def _size(self, question: Question) -> int:
        """Return the most tokens in a chunk of this row."""
        if isinstance(self._task.chunk_tokens, int):
            return self._task.chunk_tokens
        context, encoder, _ = self._tokenization
        _, around = encoder.encode(self._request(self._about("", question, question.key)).prompt, context)
        room = context - len(around) - _SPARE_TOKENS * self._mentions
        max_tokens = question.params.max_tokens
        if self._first_max_tokens is not None and max_tokens == self._task.sampling_params.max_tokens:
            max_tokens = self._first_max_tokens
        size = max(room - (max_tokens or room // 2), room // _LEAST_SHARE) // self._mentions
        if size <= self._task.chunk_overlap:
            overlap = f", and chunk_overlap is {self._task.chunk_overlap}" * bool(self._task.chunk_overlap)
            raise InputError(
                f"the rest of the prompt has {len(around)} tokens and max_model_len is {context}, "
                f"which leaves {max(size, 0)} for a chunk{overlap}"
            )
        return size

    @cached_property
    def _tokenization(self) -> _Tokenization:
        # These load transformers, which other tasks need not wait for.
        from ...actors.engine.models.checkpoint import Checkpoint
        from ...actors.engine.requests.tokenization import PromptEncoder

        checkpoint = Checkpoint(self._task.engine)
        tokenizer = checkpoint.tokenizer
        return _Tokenization(checkpoint.max_model_len, PromptEncoder(tokenizer), Splitter(tokenizer.backend_tokenizer))


def _placed(chunk: Question, stretch: Stretch, answers: list[Answer]) -> list[Answer]:
    """Give a chunk's answers its place in the whole text."""
    for answer in answers:
        answer.chunk_index, answer.chunk_start, answer.chunk_end = chunk.key.chunk, stretch.start, stretch.end
        if spans := answer.sample.spans:
            answer.sample.spans = [Span(at.path, stretch.start + at.start, stretch.start + at.end) for at in spans]
    return answers
