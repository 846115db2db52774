"""The state of one request: its prompt, samples, reasoning, stop rules, text, scores and retries.

May import: actors.engine.images, actors.engine.models, actors.engine.models.lora, actors.engine.scheduling,
actors.grammar, kernels, params.
Never imports: ray.
"""
