"""Writing a job's output: its folder and who owns it, its parts, its columns, the type of `parsed`, and the summary.

May import: jobs.inputs, jobs.spec, jobs.storage, actors.grammar.*, params.
Never imports: ray, torch.
"""
