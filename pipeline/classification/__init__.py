"""Ground classification of point clouds that are unclassified or only partly classified."""
