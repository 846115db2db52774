"""Parsing PDF, Word, PowerPoint and HTML files in child processes, and locating text on a PDF's pages.

May import: params.
Never imports: numpy, pyarrow, ray, torch.
"""
