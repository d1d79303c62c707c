"""Tasks applied to `datasets`."""
