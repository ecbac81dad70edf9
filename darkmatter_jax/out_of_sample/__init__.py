"""Fits on parts of a sample: moving windows, and a holdout."""
