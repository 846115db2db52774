"""Each family's time over a Llama's, on random weights with as many active parameters, and transformers' beside it.

    python benchmarks/families.py extract [--workloads FOLDER] [--families qwen3_5 lfm2]

The shapes are those of published models, made narrower. Heads and states keep their real sizes.
"""

import argparse
import gc
import json
import tempfile
import time
from typing import Any

import bare
import torch
import workloads
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

ANSWER = 32
COMMON = {"tie_word_embeddings": True, "max_position_embeddings": 2048, "pad_token_id": 0, "eos_token_id": 2}


def shape(
    model_type: str, width: int, inner: int, layers: int, heads: tuple[int, int, int], **more: Any
) -> dict[str, Any]:
    attention = dict(zip(("num_attention_heads", "num_key_value_heads", "head_dim"), heads, strict=True))
    sizes = {"hidden_size": width, "intermediate_size": inner, "num_hidden_layers": layers}
    return {"model_type": model_type} | sizes | attention | COMMON | more


SHAPES = {
    "llama": shape("llama", 576, 1536, 30, (9, 3, 64)),
    "qwen3_5": shape("qwen3_5_text", 512, 1856, 20, (4, 1, 256), linear_num_key_heads=8, linear_num_value_heads=8),
    "gemma4": shape(
        *("gemma4_text", 512, 2560, 15, (4, 1, 256)),
        layer_types=(["sliding_attention"] * 4 + ["full_attention"]) * 3,
        num_kv_shared_layers=5,
        use_double_wide_mlp=True,
        hidden_size_per_layer_input=128,
        vocab_size_per_layer_input=49152,
        final_logit_softcapping=30.0,
    ),
    "gpt_oss": shape("gpt_oss", 576, 576, 20, (16, 2, 64), num_local_experts=32, num_experts_per_tok=4),
    "granite_hybrid": shape(
        *("granitemoehybrid", 512, 1216, 30, (8, 2, 64)),
        layer_types=(["mamba"] * 5 + ["attention"] + ["mamba"] * 4) * 3,
        num_local_experts=0,
        shared_intermediate_size=1216,
        mamba_n_heads=16,
        mamba_d_state=128,
        position_embedding_type="nope",
    ),
    "lfm2": shape(
        "lfm2", 576, 3136, 16, (9, 3, 64), full_attn_idxs=[2, 5, 8, 10, 12, 14], block_auto_adjust_ff_dim=False
    ),
}


def active_parameters(config: Any) -> int:
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config)
    share = config.num_experts_per_tok / config.num_local_experts if getattr(config, "num_local_experts", 0) else 1
    weights = ((name, values.numel()) for name, values in model.named_parameters() if "embed_tokens" not in name)
    return round(sum(count * (share if ".experts." in name else 1) for name, count in weights))


def time_rayform(folder: str, rows: list[workloads.Row], repeats: int, dtype: str) -> float:
    """The best of several runs, each on an engine that has seen none of the rows."""
    params = {"temperature": 0, "max_tokens": ANSWER, "ignore_eos": True}
    times = []
    for _ in range(repeats):
        engine = bare.start(folder, load_format="dummy", dtype=dtype)
        start = time.perf_counter()
        outputs = bare.chat(engine, [row | {"params": params} for row in rows])
        times.append(time.perf_counter() - start)
        assert {len(output.outputs[0].token_ids) for output in outputs} == {ANSWER}
        del engine
        gc.collect()
    return min(times)


def time_transformers(config: Any, tokenizer: Any, rows: list[workloads.Row], dtype: str) -> float:
    model = AutoModelForCausalLM.from_config(config, dtype=dtype).eval()
    chats = [row["messages"] for row in rows]
    inputs = tokenizer.apply_chat_template(chats, add_generation_prompt=True, padding=True, return_tensors="pt")
    start = time.perf_counter()
    model.generate(**inputs, do_sample=False, min_new_tokens=ANSWER, max_new_tokens=ANSWER)
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    workloads.add_arguments(parser)
    parser.add_argument("--families", nargs="+", choices=SHAPES, default=list(SHAPES))
    parser.add_argument("--dtype", default=workloads.ENGINE["dtype"])
    parser.add_argument("--repeats", type=int, default=1)
    parser.add_argument("--batch", type=int, default=16, help="the rows of transformers' one batch; 0 leaves it out")
    arguments = parser.parse_args()
    tokenizer = AutoTokenizer.from_pretrained(workloads.MODEL, padding_side="left")
    for workload, rows in workloads.load(arguments).items():
        seconds = {}
        for name in dict.fromkeys(["llama", *arguments.families]):
            config = AutoConfig.for_model(**SHAPES[name], vocab_size=len(tokenizer))
            with tempfile.TemporaryDirectory() as folder:
                config.save_pretrained(folder)
                tokenizer.save_pretrained(folder)
                seconds[name] = time_rayform(folder, rows, arguments.repeats, arguments.dtype)
            figures = {"workload": workload, "family": name, "active_millions": round(active_parameters(config) / 1e6)}
            figures |= {"seconds": round(seconds[name], 1), "over_llama": round(seconds[name] / seconds["llama"], 2)}
            if batch := rows[: arguments.batch]:
                figures["transformers_seconds"] = round(
                    time_transformers(config, tokenizer, batch, arguments.dtype) * len(rows) / len(batch)
                )
            print(json.dumps(figures), flush=True)


if __name__ == "__main__":
    main()
