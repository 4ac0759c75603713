"""The robust fit and the smoothing that follows the local noise, on plain arrays."""
