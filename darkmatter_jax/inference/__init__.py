"""Tests of moments, and the confidence sets that invert them."""
