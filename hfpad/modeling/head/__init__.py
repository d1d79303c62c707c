"""A language model's logits, at the targets only."""
