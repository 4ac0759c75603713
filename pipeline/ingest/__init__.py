"""Two-pass ingest, which stores the points of a survey's inputs in spatial order."""
