"""Rare disasters with a constant probability."""
