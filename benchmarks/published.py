"""Check rayform against the configs and chat templates of published checkpoints. No weights are needed.

    python benchmarks/published.py FOLDER [--tokenizer FOLDER]...

FOLDER has `models/NAME/config.json` and `templates/NAME.jinja`. Each config must be described, or refused in one
sentence. Each template must give transformers' tokens, and a parser that leaves no constrained answer inside the
thinking. A template runs on the given tokenizer that knows most of its tags, to which the rest are added.
"""

import argparse
import re
import sys
from collections import Counter
from datetime import datetime
from pathlib import Path

import transformers

from rayform import InputError
from rayform.actors.engine.execution.estimate import MemoryEstimate
from rayform.actors.engine.models.checkpoint import Checkpoint
from rayform.actors.engine.models.thinking import suited_parser, template_thinks
from rayform.actors.engine.requests.tokenization import PromptEncoder
from rayform.params.config import EngineConfig
from rayform.params.reasoning import REASONING_PARSERS
from rayform.params.requests import ChatPrompt

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
TAG = re.compile(r"<[|\uff5c/a-z][^<>\s'\"{}]*>|\[/?(?:INST|THINK|gMASK)\]")
SYSTEM = {"role": "system", "content": "Be brief."}
USER = {"role": "user", "content": "Is ice cold? Réponds 是/否."}
CHATS = [[USER], [SYSTEM, USER], [SYSTEM, USER, {"role": "assistant", "content": "Yes."}, USER]]
SWITCHES = [{}, {"enable_thinking": False}, {"enable_thinking": True}, {"thinking": True}]
INSIDE_THINKING = re.compile(r"(<think>|\[THINK\]|<\|start\|>assistant)\s*$")
"""Ends of a prompt after which an answer cannot start. It is written apart from the table of parsers, to check it."""


def check_config(folder: Path) -> tuple[str, str]:
    """Return the outcome and its details. The folder need not have a tokenizer."""
    try:
        config = EngineConfig(model=folder, tokenizer=TOKENIZER, trust_remote_code=False)
        estimate = MemoryEstimate.of(config, Checkpoint(config))
    except InputError as error:
        cause = str(error).replace(str(folder), folder.name)
        return "FAULT" if "\n" in cause or re.search(r"\w\. [A-Z]|<class |:$", cause) else "refused", cause
    except Exception as error:
        return "FAULT", f"{type(error).__name__}: {error}"
    weights = f"{estimate.weight_bytes / 2**30:.1f} GiB, {estimate.quantization or estimate.dtype}"
    return "fused" if estimate.is_fused else "on transformers' layers", weights


def check_template(template: str, tokenizers: list[tuple]) -> tuple[str, str]:
    """Return the outcome, and the parser or the first fault."""
    tags = set(TAG.findall(template))
    tokenizer, _ = max(tokenizers, key=lambda entry: len(tags & entry[1]))
    tokenizer.add_tokens(sorted(tags - tokenizer.get_added_vocab().keys()))
    tokenizer.chat_template = template
    encoder, parser, compared = PromptEncoder(tokenizer), suited_parser(tokenizer), 0
    for arguments in SWITCHES:
        for chat in CHATS:
            if (expected := reference_tokens(tokenizer, chat, arguments)) is None:
                continue
            text, tokens = encoder.encode(ChatPrompt(chat, arguments, datetime.now().isoformat()))
            compared += 1
            if tokens != expected:
                return "FAULT", f"other tokens than transformers' for {len(chat)} messages with {arguments}"
            if INSIDE_THINKING.search(text) and not (parser and thinks(tokenizer, parser, arguments, or_is_off=True)):
                return "FAULT", f"the answer would start inside the thinking with {arguments}"
    if not compared:
        return "FAULT", "it takes none of the chats"
    details = f"{parser}, {'thinks' if thinks(tokenizer, parser, {}) else 'answers at once'}" if parser else "no parser"
    return "right", f"{details}; {compared} chats"


def thinks(tokenizer, parser: str, arguments: dict, *, or_is_off: bool = False) -> bool:
    is_off = or_is_off and arguments.get("enable_thinking") is False  # The engine then closes the thinking itself.
    return is_off or template_thinks(tokenizer, REASONING_PARSERS[parser], arguments, is_asked=False)


def reference_tokens(tokenizer, chat: list[dict], arguments: dict) -> list[int] | None:
    """Return transformers' tokens for the first form of content that the template shows, if it shows one."""
    parts = [message | {"content": [{"type": "text", "text": message["content"]}]} for message in chat]
    options = {"add_generation_prompt": True, **arguments}
    for messages in (chat, parts):
        try:
            text = tokenizer.apply_chat_template(messages, tokenize=False, **options)
        except Exception:
            continue
        if USER["content"] in text and "'text'" not in text:
            return tokenizer.apply_chat_template(messages, return_dict=False, **options)
    return None


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--tokenizer", action="append", default=[], help=f"A name or a folder, besides {TOKENIZER}.")
    parser.add_argument("--only", default="", help="A regex that the paths must match.")
    options = parser.parse_args()
    transformers.logging.set_verbosity_error()
    loaded = map(transformers.AutoTokenizer.from_pretrained, [TOKENIZER, *options.tokenizer])
    tokenizers = [(tokenizer, set(tokenizer.get_added_vocab())) for tokenizer in loaded]
    counts: Counter[str] = Counter()
    for file in [*sorted(options.folder.glob("models/*/config.json")), *sorted(options.folder.rglob("*.jinja"))]:
        if re.search(options.only, name := str(file.relative_to(options.folder))):
            is_config = file.suffix == ".json"
            outcome, details = check_config(file.parent) if is_config else check_template(file.read_text(), tokenizers)
            counts[f"{'configs' if is_config else 'templates'} {outcome}"] += 1
            print(f"{name}: {outcome}: {details}", flush=True)
    print(", ".join(f"{count} {outcome}" for outcome, count in sorted(counts.items())))
    return any("FAULT" in outcome for outcome in counts)


if __name__ == "__main__":
    sys.exit(main())
