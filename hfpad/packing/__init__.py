"""Several sequences to a row."""
