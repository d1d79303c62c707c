"""The only code that knows about `transformers.Trainer`."""
