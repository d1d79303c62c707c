"""Limits on input, far above real use, so that a wrong file or setting is refused before it fills the memory.

They are read at each use, so to change one, assign to it:

    hfpad.limits.text_chars = 500_000_000
"""

text_chars: int = 100_000_000
"""The most characters in one text."""

windows_per_text: int = 500_000
"""The most windows made of one text."""

config_bytes: int = 1_000_000
"""The largest policy or config file."""

config_depth: int = 20
"""How deep its settings may be nested."""

probe_tokens: int = 23
"""The longest row with which a model is tried: a prime, which fits no block size. 0 turns that probe off."""
