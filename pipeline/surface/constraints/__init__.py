"""Constraints on a surface besides its points: level water, breaklines, and overriding polygons."""
