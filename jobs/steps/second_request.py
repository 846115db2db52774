"""Resolves chunks that quote different values for a field, by asking the model again on the passages around them."""

import re
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from .answers import Asker, Question
from .merged_json import Candidate, Conflict
from .merging import ChunkMerge
from .splitting import Splitter
from .step import Rounds

MARGINS = (120, 40, 0)
"""The characters of context on each side of a quote. The first of these values that fits is used."""
MAX_CANDIDATES = 12
"""The most candidates in one request. With more, the winners of each group meet in further rounds."""
PASSAGE_TOKENS = 80
SEPARATOR = "\n...\n"

_SEPARATOR_TOKENS = 4
_LAST_PART_OF_A_WORD = re.compile(r"^\S{0,20}\s")
_FIRST_PART_OF_A_WORD = re.compile(r"\s\S{0,20}\Z")


class Dispute(NamedTuple):
    """A row whose chunks disagree."""

    merge: ChunkMerge
    text: str
    room: int
    """The most tokens of passages that may replace the source in the prompt."""
    question_about: Callable[[str], Question]
    """A function that builds the row's question with another text as its source."""


def settle(disputes: Sequence[Dispute], asker: Asker, splitter: Splitter) -> Rounds[None]:
    """Ask the model to choose among each open conflict's candidates, until every conflict has one left."""
    while matches := [match for dispute in disputes for match in _matches(dispute)]:
        results = yield from asker.ask([_question(*match, splitter) for match in matches])
        for (dispute, conflict, group), [answer] in zip(matches, results, strict=True):
            dispute.merge.count(answer)
            if not answer.sample.valid:
                dispute.merge.fail("the request about the chunks' conflict", answer.sample)
                continue
            winner = next(each for each in group if conflict.answer_with(each) == answer.sample.parsed)
            losers = {id(each) for each in group if each is not winner}
            conflict.candidates = [each for each in conflict.candidates if id(each) not in losers]


def _matches(dispute: Dispute) -> Iterator[tuple[Dispute, Conflict, list[Candidate]]]:
    size = min(max(dispute.room // PASSAGE_TOKENS, 2), MAX_CANDIDATES)
    for conflict in dispute.merge.open_conflicts:
        in_order = sorted(conflict.candidates, key=lambda candidate: candidate.chunk.start)
        for start in range(0, len(in_order) - 1, size):
            yield dispute, conflict, in_order[start : start + size]


def _question(dispute: Dispute, conflict: Conflict, group: list[Candidate], splitter: Splitter) -> Question:
    tokens = max(dispute.room // len(group) - _SEPARATOR_TOKENS, 1)
    passages = (_passage(dispute.text, candidate, tokens, splitter) for candidate in group)
    question = dispute.question_about(SEPARATOR.join(dict.fromkeys(filter(None, passages))))
    question.options = list(map(conflict.answer_with, group))
    return question


def _passage(text: str, candidate: Candidate, tokens: int, splitter: Splitter) -> str:
    """Return the text around a candidate's quotes, in at most `tokens`."""
    for margin in MARGINS:
        passage = SEPARATOR.join(_around(text, start, end, margin) for start, end in _clusters(candidate, margin))
        if (fitting := next(iter(splitter.split(passage, tokens))).end) == len(passage):
            break
    return passage[:fitting]


def _clusters(candidate: Candidate, margin: int) -> list[tuple[int, int]]:
    """Return the offset ranges of a candidate's quotes, joining those whose margins would overlap."""
    clusters: list[tuple[int, int]] = []
    for start, end in sorted(candidate.places):
        if clusters and start <= clusters[-1][1] + 2 * margin:
            start, end = clusters[-1][0], max(end, clusters.pop()[1])
        clusters.append((start, end))
    return clusters


def _around(text: str, start: int, end: int, margin: int) -> str:
    before, after = text[max(start - margin, 0) : start], text[end : end + margin]
    before = _LAST_PART_OF_A_WORD.sub("", before) if start > margin else before
    after = _FIRST_PART_OF_A_WORD.sub("", after) if end + margin < len(text) else after
    return before + text[start:end] + after
