"""Drafters, one per file. The interface is in engine/drafter.py."""
