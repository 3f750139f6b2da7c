"""Chain-of-thought decoding: branch on the first token, and choose among the branches."""
