"""Breaklines: a triangulation that replaces the smooth surface beside them."""
