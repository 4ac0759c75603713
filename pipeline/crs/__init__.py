"""Coordinate reference systems (CRS), vertical datums and units, and conversions between them."""
