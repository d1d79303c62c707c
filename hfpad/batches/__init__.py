"""A batch, where its sequences lie in it, and padding rows into one."""
