"""What a model's structure and config say. Nothing is run."""
