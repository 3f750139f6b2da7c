"""Finds and reads the files of checkpoints."""
