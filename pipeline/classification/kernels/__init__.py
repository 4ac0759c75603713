"""The ground filter's numerical code, on plain arrays.

x and y are in cells from a window's corner. z is in metres for 1 m cells, and is multiplied by
`plan.compute_height_scale` for larger cells, so that one model serves every point density.
"""
