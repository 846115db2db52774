"""A job's output folder: its manifest, output files, summary and lock, their audit, and migrations of old formats.

May import: jobs.files, jobs.sources, jobs.steps, jobs.student.guarantee, params.
Never imports: ray, torch.
"""
