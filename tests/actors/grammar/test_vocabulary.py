import pickle
import subprocess
import sys

import pytest

from rayform.actors.grammar.vocabulary import Vocabulary
from tests.actors.grammar.support import MANY, allowed, build, gpt2, sentencepiece, smollm, vocabulary_of

TOKENIZERS = [smollm, gpt2, sentencepiece, lambda: sentencepiece(legacy=True)]


@pytest.mark.parametrize("tokenizer", TOKENIZERS)
@pytest.mark.parametrize("text", ["abc abc", " abc", 'é雨🦜\t"\\', "a\n\nb", "<s><think><|endoftext|>", "▁"])
def test_spelling_keeps_every_byte(tokenizer, text):
    vocabulary = vocabulary_of(tokenizer())
    assert vocabulary.decode(vocabulary.spell(text.encode())) == text


@pytest.mark.parametrize("tokenizer", [smollm, gpt2])
def test_byte_level_tokens_agree_with_the_tokenizer(tokenizer):
    vocabulary, text = vocabulary_of(tokenizer()), '{"naïve": "unbelievably 🦜"}'
    assert vocabulary.spell(text.encode()) == tokenizer().encode(text, add_special_tokens=False)
    for token in range(100, 49_000, 97):
        assert vocabulary.decode([token]) == tokenizer().backend_tokenizer.decode([token])


@pytest.mark.parametrize("legacy", [False, True])
def test_sentencepiece_spelling_adds_no_leading_space(legacy):
    tokenizer = sentencepiece(legacy)
    assert tokenizer.convert_ids_to_tokens(vocabulary_of(tokenizer).spell(b"abc b")) == ["abc", "▁b"]


@pytest.mark.parametrize("uses", [1, MANY])
@pytest.mark.parametrize("size", [None, 448, 500])
def test_no_mask_allows_a_special_control_or_padding_token(uses, size):
    tokenizer = sentencepiece()
    vocabulary = vocabulary_of(tokenizer, size)
    tokens = allowed(build(vocabulary, uses, regex="(?s).*").start(), vocabulary).tolist()
    assert vocabulary.size == (size or len(tokenizer)) and max(tokens) < len(tokenizer)
    pieces = set(tokenizer.convert_ids_to_tokens(tokens))
    assert pieces >= {"\n\n", "A", "<0x41>", "<0xF0>"}
    assert not pieces & {"<unk>", "<s>", "</s>", "<think>", "<0x80>", "<0xFF>"}


def test_a_vocabulary_is_made_once_and_keyed_by_content():
    vocabulary = Vocabulary.from_tokenizer(sentencepiece())
    assert vocabulary is Vocabulary.from_tokenizer(sentencepiece())
    assert vocabulary.key == vocabulary_of(sentencepiece.__wrapped__()).key != vocabulary_of(size=500).key


def test_the_library_needs_no_transformers_torch_or_ray():
    script = """
import pickle, sys
from rayform import StructuredOutputsParams
from rayform.actors.grammar.constraint import Constraint, compile_grammar
vocabulary = pickle.load(sys.stdin.buffer)
assert Constraint(compile_grammar(StructuredOutputsParams(regex="a+"), vocabulary, 100), vocabulary).accepts("aa")
print(sorted({"transformers", "torch", "ray"} & sys.modules.keys()))
"""
    done = subprocess.run([sys.executable, "-c", script], input=pickle.dumps(vocabulary_of()), capture_output=True)
    assert done.stdout.strip() == b"[]", done.stderr
