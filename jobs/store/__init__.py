"""A job's output folder: its manifest, output files, summary and lock, their audit, and migrations of old formats.

May import: jobs.files, jobs.sources, jobs.steps, params.
Never imports: ray, torch.
"""
