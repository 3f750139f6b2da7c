"""The Triton back end: the same graphs as the native one, on a CUDA GPU."""
