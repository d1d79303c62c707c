"""Engines: each turns whole texts into token ids, and does nothing else."""
