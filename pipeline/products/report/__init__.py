"""The HTML report that describes a surface and its accuracy."""
