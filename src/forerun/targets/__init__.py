"""Targets: the distribution that the text must follow."""
