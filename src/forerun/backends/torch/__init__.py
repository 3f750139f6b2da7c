"""The torch back end: transformers' causal language models, on any torch device."""
