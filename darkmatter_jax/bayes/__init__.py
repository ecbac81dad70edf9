"""Posteriors: from moments, from an exact likelihood, or from a simulator."""
