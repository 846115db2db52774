"""From logits to a token: masks, logits processors, the sampler and logprobs.

May import: actors.engine.requests, actors.grammar, kernels, params.
Never imports: ray, transformers.
"""
