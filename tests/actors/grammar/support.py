"""Tokenizers, and ways to drive a constraint as the engine does."""

import json
from functools import cache

import numpy as np
from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, pre_tokenizers
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from rayform import StructuredOutputsParams
from rayform.actors.grammar.compiler import compile_grammar
from rayform.actors.grammar.constraint import Constraint
from rayform.actors.grammar.vocabulary import Vocabulary

MANY = 1_000_000
MERGES = [
    *[("▁", '"'), ('"', ":"), ('"', ","), ("{", '"'), ('"', "}"), ("▁", "a"), ("a", "b"), ("ab", "c"), ("▁", "b")],
    *[("t", "r"), ("tr", "u"), ("tru", "e"), ("1", "0"), ("-", "-"), ("--", "--"), ("é", "é"), ("[", "]")],
]


@cache
def pretrained(name):
    return AutoTokenizer.from_pretrained(name)


def smollm():
    return pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")


def gpt2():
    return pretrained("openai-community/gpt2")


@cache
def sentencepiece(legacy=False):
    """Like Llama 2's, but small: byte fallback, and a space marker that is put before every text."""
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "é", "雨"]
    pieces += [*map(chr, range(0x21, 0x7F)), *(left + right for left, right in MERGES)]
    model = models.BPE({piece: token for token, piece in enumerate(pieces)}, MERGES, byte_fallback=True)
    backend = Tokenizer(model)
    if legacy:
        backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    else:
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    backend.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    )
    backend.add_tokens([AddedToken("<think>", normalized=False), AddedToken("\n\n", normalized=False)])
    return PreTrainedTokenizerFast(tokenizer_object=backend, unk_token="<unk>", bos_token="<s>", eos_token="</s>")


def vocabulary_of(tokenizer=None, size=None):
    return Vocabulary.from_tokenizer(tokenizer or sentencepiece(), size)


def build(vocabulary=None, uses=1, **fields):
    vocabulary = vocabulary or vocabulary_of()
    return Constraint(compile_grammar(StructuredOutputsParams(**fields), vocabulary, uses), vocabulary)


def standard(schema, **fields):
    """A constraint that leaves objects open, as the standard does."""
    return build(json=schema, disable_additional_properties=False, **fields)


def dumps(value, compact=False):
    return json.dumps(value, ensure_ascii=False, separators=(",", ":") if compact else None)


def allowed(cursor, vocabulary):
    mask = np.full(vocabulary.mask_words, 0xFFFFFFFF, np.uint32)
    cursor.fill_mask(mask)
    return np.flatnonzero(np.unpackbits(mask.view(np.uint8), bitorder="little"))


def walk(constraint, rng, vocabulary=None, budget=None, limit=2_000, prefer=b'"]},'):
    """The tokens of a random answer, or None if it passes `limit`. With a budget, it is closed in time."""
    vocabulary = vocabulary or vocabulary_of()
    liked = [vocabulary.token_of[bytes([byte])] for byte in prefer]
    cursor, tokens = constraint.start(), []
    while not cursor.must_end() and not (cursor.can_end() and rng.random() < 0.2):
        if len(tokens) > limit:
            return None
        if not (step := cursor.forced_tokens()):
            options = allowed(cursor, vocabulary)
            favourites = [token for token in liked if token in options]
            step = [int(rng.choice(favourites if favourites and rng.random() < 0.25 else options))]
        if budget is not None and not cursor.can_close_after(step, budget - len(tokens) - len(step)):
            step = cursor.closing_tokens()
            cursor.advance(step)
            assert cursor.can_end()
            return tokens + step
        cursor.advance(step)
        tokens += step
    return tokens


def answers(constraint, rng, count, vocabulary=None, **options):
    vocabulary = vocabulary or vocabulary_of()
    walks = (walk(constraint, rng, vocabulary, **options) for _ in range(count))
    return [vocabulary.join(tokens).decode() for tokens in walks if tokens is not None]
