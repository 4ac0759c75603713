"""Hold-out fits, and the standard deviations that they calibrate."""
