"""The sampling engine. `engine.py` is its loop: schedule, run the model, sample, report.

May import: actors.engine.*, actors.grammar, kernels, params.
Never imports: ray.
"""
