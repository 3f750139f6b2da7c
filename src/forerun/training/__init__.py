"""Trains drafting heads on the target's own replies."""
