"""The driver and its pools of workers and compilers, on a private or an existing Ray cluster."""
