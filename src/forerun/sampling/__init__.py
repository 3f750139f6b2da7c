"""From logits to tokens: options, processors, the sampler and the accept rules."""
