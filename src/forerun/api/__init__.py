"""The Python library: loads a model, turns prompts into requests and runs them."""
