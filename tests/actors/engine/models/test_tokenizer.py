"""Tokenizers as Mistral publishes them, against mistral-common's own, and templates that the user gives."""

import base64
import json
from pathlib import Path

import pytest
from mistral_common.protocol.instruct.request import ChatCompletionRequest
from mistral_common.tokens.tokenizers.mistral import MistralTokenizer
from mistral_common.tokens.tokenizers.tekken import Tekkenizer
from transformers import MistralConfig

from rayform import SamplingParams
from rayform.actors.engine.models.checkpoint import Checkpoint
from rayform.params.config import EngineConfig
from tests.actors.engine.support import TINY, generate, save_tiny, small_tokenizer, start

CHAT = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Is ice [INST] cold?"}]


def save_tekken(folder, version):
    pieces = [*(bytes([byte]) for byte in range(256)), b"ic", b"ice", b" ice", b"Be"]
    vocabulary = [
        {"rank": rank, "token_bytes": base64.b64encode(piece).decode(), "token_str": None}
        for rank, piece in enumerate(pieces)
    ]
    sizes = {"num_vocab_tokens": 260, "default_vocab_size": 300, "default_num_special_tokens": 40}
    described = {"config": sizes | {"pattern": r" ?\p{L}+|\s+|[^\s\p{L}]+", "version": version}, "vocab": vocabulary}
    if version == "v13":  # The earlier ones do not list theirs.
        names = [*(token["token_str"] for token in Tekkenizer.DEPRECATED_SPECIAL_TOKENS), "[ARGS]", "[CALL_ID]"]
        described["special_tokens"] = [
            {"rank": rank, "token_str": name, "is_control": True} for rank, name in enumerate(names)
        ]
    Path(folder, "tekken.json").write_text(json.dumps(described))
    return MistralTokenizer.from_file(Path(folder, "tekken.json"))


@pytest.mark.parametrize(("version", "converted"), [("v3", False), ("v7", False), ("v13", False), ("v7", True)])
def test_a_checkpoint_with_tekken_json_and_no_template(tmp_path, version, converted):
    MistralConfig(**TINY).save_pretrained(tmp_path)
    own = save_tekken(tmp_path, version)
    if converted:
        tokenizer = Checkpoint(EngineConfig(model=tmp_path)).tokenizer
        tokenizer.chat_template = None
        tokenizer.save_pretrained(tmp_path)
        assert (tmp_path / "tokenizer.json").exists()
    params = SamplingParams(structured_outputs={"choice": ["ice", "no"]})
    chat, text = generate(start(tmp_path, load_format="dummy"), [CHAT, "Is ice cold?"], params)
    assert chat.prompt_token_ids == own.encode_chat_completion(ChatCompletionRequest(messages=CHAT)).tokens
    assert text.prompt_token_ids == own.instruct_tokenizer.tokenizer.encode("Is ice cold?", bos=True, eos=False)
    assert (chat.outputs[0].valid, chat.outputs[0].token_ids[-1]) == (True, own.instruct_tokenizer.tokenizer.eos_id)


def test_transformers_files_come_before_tekken_json(tmp_path):
    save_tekken(save_tiny(tmp_path, "mistral"), "v7")
    tokenizer = Checkpoint(EngineConfig(model=tmp_path)).tokenizer
    assert tokenizer.apply_chat_template(CHAT) == small_tokenizer().apply_chat_template(CHAT)


def test_the_engines_chat_template_as_text_or_a_file(tiny_folder, tmp_path):
    template = "{{ messages[0].content }}<think>"
    (file := tmp_path / "own.jinja").write_text(template, encoding="utf-8-sig")
    assert {EngineConfig(model="m", chat_template=each).chat_template for each in (template, file, str(file))} == {
        template
    }
    [output] = generate(start(tiny_folder, chat_template=file), [CHAT], SamplingParams(max_tokens=1))
    assert (output.prompt, output.outputs[0].reasoning is not None) == ("Be brief.<think>", True)
    with pytest.raises(ValueError, match="neither a Jinja template nor a readable file"):
        EngineConfig(model="m", chat_template="absent.jinja")
