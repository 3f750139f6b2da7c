"""Measures and predicts what speculation gains on this machine."""
