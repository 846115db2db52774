import random
import textwrap
from itertools import pairwise

import pytest
from transformers import AutoTokenizer

from rayform.jobs.steps.splitting import Splitter
from tests.jobs.support import MODEL

PIECES = [
    *["the", "harbour", "Dr.", "3.14", "Zoë", "e\u0301te\u0301", "x" * 90, "<|im_end|>", '"Stop!"', "naïve,"],
    *["你好", "。", "東京は", "สวัสดี", "👩‍👩‍👧", "👍🏽", "\u00a0", "\0"],
    *[" "] * 14,
    *[". ", "? ", ".\n", "\n", "\n\n", "\r\n\r\n", "\t", " " * 40],
]


@pytest.fixture(scope="module")
def tokenizer():
    return AutoTokenizer.from_pretrained(MODEL)


@pytest.fixture(scope="module")
def splitter(tokenizer):
    return Splitter(tokenizer.backend_tokenizer)


def texts(splitter, text, tokens, overlap=0):
    return [text[start:end] for start, end, _ in splitter.split(text, tokens, overlap)]


@pytest.mark.parametrize("seed", range(4))
def test_chunks_cover_any_text_within_their_sizes(tokenizer, splitter, seed):
    def count(text):
        return len(tokenizer(text, add_special_tokens=False, split_special_tokens=True).input_ids)

    draw = random.Random(seed)
    for _ in range(40):
        text = "".join(draw.choices(PIECES, k=draw.choice([0, 1, 30, 300])))
        tokens = draw.choice([1, 2, 5, 16, 60, 200])
        overlap = draw.choice([0, tokens // 4, tokens - 1] if tokens < 60 else [0, tokens // 4])
        chunks = list(splitter.split(text, tokens, overlap))
        assert (chunks[0].start, chunks[-1].end) == (0, len(text))
        for chunk in chunks:
            assert chunk.end - chunk.start == 1 or count(text[chunk.start : chunk.end]) == chunk.tokens <= tokens
        for before, after in pairwise(chunks):
            assert before.start < after.start <= before.end < after.end
            assert count(text[after.start : before.end]) <= overlap


def test_it_cuts_at_paragraphs_then_sentences_then_words(splitter):
    first, second = "It rained. Dr. Lee came late to the old harbour. ", "We left at noon. All was well."
    assert texts(splitter, f"{first}\n\n{second}", 22) == [f"{first}\n\n", second]
    assert texts(splitter, first + second, 17) == [first, second]
    assert texts(splitter, "one two three four five six seven", 6) == ["one two three four", " five six seven"]
    assert texts(splitter, "今天下雨。我们在家。" * 2, 14) == ["今天下雨。", "我们在家。"] * 2
    assert texts(splitter, first, 100) == [first]


@pytest.mark.parametrize("row", ["| Hinge no. 4, excl. VAT | 4.50 |\n", "- Order it. Pay by Dec. 4 at the latest\r\n"])
def test_table_rows_and_list_items_stay_whole(splitter, row):
    chunks = texts(splitter, row * 14, 80)
    assert len(chunks) > 2
    assert {line for chunk in chunks for line in chunk.splitlines() if line} == {row.strip()}


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_wrapped_prose_is_cut_at_sentences(splitter, newline):
    text = newline.join(textwrap.wrap("The ship left the old harbour at noon, with all hands on deck. " * 20, 70))
    chunks = texts(splitter, text, 50)
    assert "".join(chunks) == text
    assert {chunk.rstrip()[-5:] for chunk in chunks} == {"deck."}


def test_an_overlap_repeats_whole_sentences(splitter):
    chunks = texts(splitter, "".join(f"Ship {letter * 3} left port. " for letter in "abcdefgh"), 30, 9)
    assert len(chunks) > 2
    for before, after in pairwise(chunks):
        assert after.startswith("Ship") and before.endswith(after[: after.index(".") + 2])


@pytest.mark.parametrize("tokens", range(3, 14))
def test_a_last_line_break_gets_no_chunk_of_its_own(splitter, tokens):
    assert all(map(str.strip, texts(splitter, "It rained. We stayed at home all day.\n\n", tokens)))


@pytest.mark.parametrize("unit", ["A ship left the port. ", "x", " ", "字", "\n"])
def test_each_character_is_tokenized_a_bounded_number_of_times(splitter, monkeypatch, unit):
    read, tokenize = [], splitter._count
    monkeypatch.setattr(splitter, "_count", lambda text: read.append(len(text)) or tokenize(text))
    totals = []
    for size in (8_000, 24_000):
        read.clear()
        list(splitter.split(unit * (size // len(unit)), 32, 4))
        totals.append(sum(read) / size)
    assert totals[1] < 1.25 * totals[0]
