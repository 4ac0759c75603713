"""Readers of points, grids and vector features, and writers of CSV and LAS files."""
