"""Reading a job's input: finding its files, and a module for each format.

May import: jobs.files, params.
Never imports: ray, torch.
"""
