"""The host's side of the GPU path, on torch's CUDA build and a driver whose kernels do nothing."""
