"""Training of the classifier's weights: `python -m training DATA`. See docs/ground.md."""
