"""Contour lines: tracing a surface block by block, joining the segments, and writing them."""
