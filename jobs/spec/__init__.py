"""What a job asks for: its settings, job file, task, prompt template, each row's request, and its manifest.

May import: jobs.inputs, jobs.media, jobs.storage, actors.grammar.*, params.
Never imports: ray, torch.
"""
