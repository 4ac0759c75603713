"""Measure a surface's errors at independent points, and test them against standards."""
