"""Arrow columns into arrays."""
