"""The native back end: our own CPU kernels."""
