"""numpy's elementwise functions, on vectors."""
