"""Turns text and conversations into token ids, and ids back into text."""
