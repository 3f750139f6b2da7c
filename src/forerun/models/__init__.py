"""Model architectures, described as graphs of operations that hold no weights."""
