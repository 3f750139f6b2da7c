"""Turns logits into tokens: the options, logits processors, sampler and accept rules."""
