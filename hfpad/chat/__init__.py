"""Conversations, through any chat template."""
