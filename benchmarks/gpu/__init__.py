"""The check and the benchmark for a GPU machine. It needs neither Ray nor a network."""
