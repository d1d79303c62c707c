"""Processors, images and audio. Nothing here is imported until a `PolicyProcessor` is made."""
