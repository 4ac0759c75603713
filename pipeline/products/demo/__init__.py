"""Synthetic surveys for the manual's walkthroughs. Each site's `FILES` maps file names to their writers.

A site's functions take `x` and `y` as arrays of one shape, in metres from its south-west corner, and return
metres. The true surface is one of those functions, so results can be compared with it.
"""
