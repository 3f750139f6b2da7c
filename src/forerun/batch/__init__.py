"""A file of prompts in, and a result per line out, so that a crash loses nothing."""
