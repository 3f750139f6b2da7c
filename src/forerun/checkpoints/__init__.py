"""Reading what a checkpoint holds: files, tensors, tokenizer, and its network as data."""
