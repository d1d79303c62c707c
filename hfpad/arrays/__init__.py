"""Arrays, with no tokenizer."""
