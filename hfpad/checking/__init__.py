"""`check` and `show`: what anyone's batches hold, and what is wrong with them."""
