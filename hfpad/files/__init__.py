"""Files, as people save them, to `datasets`."""
