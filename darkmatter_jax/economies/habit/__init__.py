"""External habit."""
