"""Running sequences end to end in one row, each seeing only itself."""
