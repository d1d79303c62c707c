"""Pure functions from lengths to indices."""
