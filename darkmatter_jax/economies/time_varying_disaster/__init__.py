"""Disasters with a moving intensity."""
