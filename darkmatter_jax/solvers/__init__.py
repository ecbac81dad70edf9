"""Quadrature, interpolation and collocation for economies."""
