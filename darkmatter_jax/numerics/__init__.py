"""Numerical building blocks that know no econometrics."""
