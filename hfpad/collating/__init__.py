"""Rows to one batch."""
