"""Continuing a batch of prompts as each is continued alone."""
