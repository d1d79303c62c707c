"""Continuing many prompts as each is continued alone: in hfpad's own loop, or else through `model.generate`."""
