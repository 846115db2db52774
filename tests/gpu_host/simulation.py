"""How much of its time a simulated H100 idles, while Ray and the real engine feed it extraction requests.

    python -m tests.gpu_host.null_driver -m tests.gpu_host.simulation

The time runs from a load's first step to its last. It is a timing of the host, so the machine must be quiet.
"""

import argparse
import json
import random
import tempfile

from tests.support.quiet import make_ray_quiet

SHARED_WORDS = 350


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sequences", type=int, nargs="+", default=[64, 256, 1024], help="max_num_seqs")
    parser.add_argument("--tiers", nargs="+", choices=["table", "matcher"], default=["table", "matcher"])
    parser.add_argument("--own-words", type=int, default=48, help=f"of each prompt, after {SHARED_WORDS} shared ones")
    parser.add_argument("--rounds", type=int, default=8, help="requests, as a multiple of the sequences")
    options = parser.parse_args()

    make_ray_quiet()
    from rayform.cluster.deployment import Deployment
    from rayform.params.config import EngineConfig
    from tests.support.clusters import fixed_cluster

    from .simulated_gpu import simulated_engine
    from .support import save_shape

    with tempfile.TemporaryDirectory() as folder, fixed_cluster(cpus=4, gpus=1):
        settings = {"model": save_shape(folder, "qwen3-8b"), "device": "cuda", "load_format": "dummy"}
        for sequences in options.sequences:
            with Deployment(EngineConfig(**settings, max_num_seqs=sequences), simulated_engine) as deployment:
                for tier in options.tiers:
                    measure(deployment, tier, 64, options.own_words)
                    figures = measure(deployment, tier, options.rounds * sequences, options.own_words)
                    print(json.dumps({"sequences": sequences, "tier": tier, **figures}), flush=True)


def requests_of(tier, count, own_words):
    from rayform import SamplingParams
    from rayform.params.requests import ChatPrompt, Request

    from .simulated_gpu import SCHEMAS, WORDS

    rng = random.Random(f"{count} {tier}")
    params = SamplingParams(temperature=0, max_tokens=200, structured_outputs={"json": SCHEMAS[tier]})

    def message(role, words):
        return {"role": role, "content": " ".join(rng.choices(WORDS, k=words))}

    shared = message("system", SHARED_WORDS)
    return [Request(ChatPrompt([shared, message("user", own_words)]), params, salt=row) for row in range(count)]


def measure(deployment, tier, count, own_words):
    from .null_driver import counters

    requests, clock = requests_of(tier, count, own_words), counters()
    clock["busy"] = clock["idle"] = clock["free_at"] = 0
    valid = sum(output.outputs[0].valid for output in deployment.client.run(requests))
    if valid < count or deployment.stats().fallbacks:
        raise RuntimeError(f"{valid} of {count} answers are valid; fallbacks: {deployment.stats().fallbacks}")
    seconds, idle = (clock["busy"] + clock["idle"]) / 1e9, clock["idle"] / 1e9
    return {"requests": count, "seconds": round(seconds, 2), "idle": round(idle / seconds, 3)}


if __name__ == "__main__":
    main()
