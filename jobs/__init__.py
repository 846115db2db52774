"""What users call: `LLM`, the Ray Data stage, the Parquet job and the command line."""
