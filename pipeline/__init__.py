"""The terrain pipeline, from reading points to writing outputs. Its public names are in `terrafit`."""

__version__ = "0.3.0"
