"""The columns of an array of points. Numba compiles these names as constants.

Every array of points starts with x, y and z. A module whose arrays have another fourth column, or further
columns, names those itself.
"""

X, Y, Z, WEIGHT = range(4)
XY, XYZ = slice(Z), slice(WEIGHT)
