"""Asks about a long text in chunks, and merges the chunks' answers or gives each an output row."""

from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property, partial
from itertools import islice
from typing import TYPE_CHECKING, Any, NamedTuple

import msgspec

from ...params.errors import InputError
from ...params.outputs import Span
from ...params.requests import Request
from ...params.sampling import SamplingParams
from .answers import Answer, Asker, Question
from .merged_json import check_merge_rules
from .merging import ChunkMerge, Schemas
from .rows import RowReader
from .second_request import Dispute, settle
from .splitting import Splitter, Stretch
from .step import Context, Rounds, RowKey
from .task import AUTO, TaskConfig, require_mergeable

if TYPE_CHECKING:
    from ...actors.engine.requests.tokenization import PromptEncoder

_SPARE_TOKENS = 8  # A chunk may take a few more tokens where it joins the template.
_LEAST_SHARE = 4
"""With `auto`, a chunk gets at least a quarter of the free context, however large max_tokens is."""


_Chunks = tuple[list[Stretch], list[Question]]


class _Tokenization(NamedTuple):
    context: int
    encoder: "PromptEncoder"
    splitter: Splitter


class Chunked:
    """Splits each question's source with the model's tokenizer, and has another asker answer the chunks."""

    def __init__(self, inner: Asker, reader: RowReader, task: TaskConfig, context: Context) -> None:
        self._source = reader.require_source("chunk_tokens")
        self._mentions = reader.template.columns.count(self._source)
        if not self._mentions:
            raise InputError(f"chunk_tokens splits {self._source!r}, so the prompt must name it as {{{self._source}}}")
        self._inner, self._reader, self._task, self._schemas = inner, reader, task, Schemas()
        self._first_max_tokens: int | None = context.state.get("max_tokens")
        self._merge_rule: str | None = context.defaults.get("merge")
        if task.constraint is not None and task.constraint.is_json:
            check_merge_rules(task.constraint.schema())

    def fit(self) -> dict[str, Any]:
        """Load the tokenizer, so that errors come early, and return the state that later runs need to split
        identically.
        """
        _ = self._tokenization
        if self._task.chunk_tokens == AUTO and not self._task.merge_chunks:  # A retry may raise max_tokens.
            return {"max_tokens": self._task.sampling_params.max_tokens or 0}
        return {}

    def ask(self, questions: Sequence[Question]) -> Rounds[list[list[Answer]]]:
        split = list(map(self._split, questions))
        asked = iter((yield from self._inner.ask([chunk for _, chunks in split for chunk in chunks])))
        answers = [list(islice(asked, len(chunks))) for _, chunks in split]
        if self._task.merge_chunks:
            return (yield from self._merged(questions, split, answers))
        return [
            [answer for placed in map(_placed, chunks, stretches, own) for answer in placed] if stretches else own[0]
            for (stretches, chunks), own in zip(split, answers, strict=True)
        ]

    def _merged(
        self, questions: Sequence[Question], split: list[_Chunks], answers: list[list[list[Answer]]]
    ) -> Rounds[list[list[Answer]]]:
        """Merge each row's chunk answers into one answer per sample, asking the model again about conflicting
        quotes.
        """
        merges, disputes = [], []
        for question, (stretches, chunks), own in zip(questions, split, answers, strict=True):
            key, text = chunks[0].key, question.texts.get(self._source, "")
            samples = [list(zip(stretches, each, strict=True)) for each in zip(*own, strict=True)] if stretches else []
            merges.append([ChunkMerge(key, text, each, self._schemas, self._merge_rule) for each in samples])
            for merge in (each for each in merges[-1] if each.open_conflicts):
                # The second request is seeded as one more chunk would be.
                about = partial(self._about, question=question, key=key._replace(chunk=len(chunks), samples=()))
                disputes.append(Dispute(merge, text, self._room(question, stretches), about))
        if disputes:
            yield from settle(disputes, self._inner, self._tokenization.splitter)
        results = [[merge.finish() for merge in of_row] or own[0] for of_row, own in zip(merges, answers, strict=True)]
        for question, of_row in zip(questions, results, strict=True):
            for answer in of_row if _lacks_logprobs(question.params) else ():
                answer.sample.logprobs = None  # Only merging asked for them.
        return results

    def _room(self, question: Question, stretches: list[Stretch]) -> int:
        """Return how many tokens a follow-up request may put in the source's place: at least the longest chunk's."""
        longest = max(stretch.tokens for stretch in stretches)
        with suppress(InputError):
            return longest if self._reader.reads_images else max(longest, self._auto_size(question))
        return longest

    def _split(self, question: Question) -> _Chunks:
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
        if self._task.merge_chunks and stretches[1:] and _lacks_logprobs(question.params):
            # Of two values that differ, the likelier one wins.
            question = msgspec.structs.replace(question, params=msgspec.structs.replace(question.params, logprobs=0))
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
        return self._task.chunk_tokens if isinstance(self._task.chunk_tokens, int) else self._auto_size(question)

    def _auto_size(self, question: Question) -> int:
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


def _lacks_logprobs(params: SamplingParams) -> bool:
    return params.logprobs is None and not params.logprob_token_ids


def _placed(chunk: Question, stretch: Stretch, answers: list[Answer]) -> list[Answer]:
    """Set a chunk's index and offsets on its answers, and shift their spans to positions in the whole text."""
    for answer in answers:
        answer.chunk_index, answer.chunk_start, answer.chunk_end = chunk.key.chunk, stretch.start, stretch.end
        if spans := answer.sample.spans:
            answer.sample.spans = [Span(at.path, stretch.start + at.start, stretch.start + at.end) for at in spans]
    return answers
