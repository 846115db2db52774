"""`rayform export`: an output's rows as one flat workbook, CSV file or JSON Lines file, written as a stream.

May import: jobs.files, jobs.report.output, jobs.store, params.
Never imports: ray, torch, transformers.
"""
