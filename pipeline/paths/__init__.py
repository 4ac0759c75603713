"""Locations of inputs, stores and outputs: local paths, S3, HTTP and zip archives."""
