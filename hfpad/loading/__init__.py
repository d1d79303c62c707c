"""A dataset to an epoch of batches: samplers and the loader."""
