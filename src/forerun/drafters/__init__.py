"""The built-in drafters, one per file. The interface is in engine/drafter.py."""
