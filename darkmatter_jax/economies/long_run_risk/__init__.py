"""Long-run risk."""
