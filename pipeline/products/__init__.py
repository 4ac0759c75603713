"""Products of a fitted surface: rasters, volumes, uncertainty, validation and the report."""
