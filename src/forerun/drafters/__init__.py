"""The built-in drafters, and what loads and helps them. Their interface is in engine/drafter.py."""
