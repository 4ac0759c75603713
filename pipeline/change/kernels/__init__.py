"""Numerical code for comparing surveys, on plain arrays."""
