"""Trying a model on a few made-up rows."""
