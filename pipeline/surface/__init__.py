"""Surfaces fitted to the point cloud. `interface` defines what a basis provides, and `bases` lists them."""
