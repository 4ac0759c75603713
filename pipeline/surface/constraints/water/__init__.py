"""Detecting lakes and rivers, and flattening them on any kind of surface.

In the modules that work on arrays of cells, coordinates are in cells and heights are in metres upward.
"""
