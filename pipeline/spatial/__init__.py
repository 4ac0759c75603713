"""Boxes, cells, rasters and planes, on plain arrays, for use by every other package."""
