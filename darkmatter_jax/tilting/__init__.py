"""Exponential tilting, and empirical likelihood's counterpart."""
