"""Reading a job's input: finding its files, and a module for each format.

May import: jobs.documents, jobs.files, jobs.media.ahead, params.
Never imports: ray, torch.
"""
