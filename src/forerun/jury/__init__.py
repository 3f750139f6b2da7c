"""Juries: several models whose combined distribution is the target."""
