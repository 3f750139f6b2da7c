"""Measures and predicts the speed-up of a target and its drafters."""
